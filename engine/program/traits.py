"""The table of primitives, and what any stage may ask about one.

A Primitive is its name, as a string, so tables of rules are keyed by plain names. `reference.py` says what each
computes, and `derivatives.py` gives its gradient.
"""

from __future__ import annotations

from enum import Enum, auto

from tfl.engine.program import attributes as a
from tfl.engine.program import dtypes
from tfl.engine.program.dtypes import Family


class Kind(Enum):
    SOURCE = auto()  # It has no operands, and costs nothing to make again where it is used.
    ELEMENTWISE = auto()  # Its operands broadcast as in numpy.
    VIEW = auto()  # Each result is its one operand's memory, read in another order.
    COPY = auto()  # Each element comes from an operand or is a fill, but no strides can say from where.
    ALONG_AXES = auto()
    DOT = auto()
    CONVOLUTION = auto()
    MARKER = auto()  # Its first operand, unchanged. Only differentiation and the exporter see it.
    CONTROL = auto()
    DECOMPOSITION = auto()
    CALL = auto()
    OTHER = auto()


class Primitive(str):
    kind: Kind
    attributes: type  # A TypedDict from `attributes.py`.
    accepts: Family | None  # For an elementwise function, the one type of all its operands.
    compares: bool  # Its result is boolean.
    commutes: bool  # On anything but strings.

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return primitive, (str(self),)

    @property
    def is_source(self) -> bool:
        return self.kind is Kind.SOURCE

    @property
    def is_elementwise(self) -> bool:
        return self.kind is Kind.ELEMENTWISE

    @property
    def is_view(self) -> bool:
        return self.kind is Kind.VIEW

    @property
    def is_marker(self) -> bool:
        return self.kind is Kind.MARKER

    @property
    def is_convolution(self) -> bool:
        return self.kind is Kind.CONVOLUTION

    @property
    def needs_no_kernel(self) -> bool:
        """Whatever reads its result can find the elements itself."""
        return self.kind in (Kind.SOURCE, Kind.VIEW)


def _rows(
    names: str,
    kind: Kind,
    attributes: type = a.Bare,
    accepts: Family | None = None,
    compares: bool = False,
    commutes: bool = False,
) -> dict[str, Primitive]:
    rows = {name: Primitive(name) for name in names.split()}
    for row in rows.values():
        row.kind, row.attributes, row.accepts = kind, attributes, accepts
        row.compares, row.commutes = compares, commutes
    return rows


def _functions(names: str, accepts: Family, compares: bool = False, commutes: bool = False) -> dict[str, Primitive]:
    return _rows(names, Kind.ELEMENTWISE, a.Bare, accepts, compares, commutes)


PRIMITIVES = {
    **_rows("constant iota", Kind.SOURCE),
    **_rows("size", Kind.SOURCE, a.Size),
    **_functions("add", dtypes.NUMBERS_OR_STRINGS, commutes=True),
    **_functions("multiply", dtypes.NUMBERS, commutes=True),
    **_functions("subtract floordiv floormod pow abs sign negative maximum minimum", dtypes.NUMBERS),
    **_functions("divide sqrt rsqrt exp expm1 log log1p erf sigmoid floor ceil round", dtypes.FLOATS),
    **_functions("sin cos tan asin acos atan atan2 sinh cosh tanh", dtypes.FLOATS),
    **_functions("and or", dtypes.BOOLEANS, commutes=True),
    **_functions("not", dtypes.BOOLEANS),
    **_functions("bitwise_and bitwise_or bitwise_xor threefry", dtypes.INTEGERS),
    **_functions("left_shift right_shift", dtypes.INTEGERS),  # By less than the type's width.
    **_functions("equal not_equal", dtypes.ANYTHING, compares=True, commutes=True),
    **_functions("less less_equal", dtypes.NUMBERS, compares=True),
    **_rows("select cast", Kind.ELEMENTWISE),
    **_rows("reshape broadcast", Kind.VIEW),
    **_rows("transpose", Kind.VIEW, a.Transpose),
    **_rows("slice", Kind.VIEW, a.Slice),
    **_rows("split", Kind.VIEW, a.Along),
    **_rows("windows", Kind.VIEW, a.Windows),
    **_rows("pad", Kind.COPY, a.Pad),
    **_rows("concat", Kind.COPY, a.Along),
    **_rows("take", Kind.COPY),
    **_rows("decode", Kind.COPY, a.Decode),
    **_rows("reduce", Kind.ALONG_AXES, a.Reduce),
    **_rows("scatter", Kind.ALONG_AXES, a.Scatter),
    **_rows("overlap_add", Kind.ALONG_AXES, a.Windows),
    **_rows("cumsum", Kind.ALONG_AXES, a.Along),
    **_rows("argsort", Kind.ALONG_AXES, a.Sort),
    **_rows("dot", Kind.DOT, a.Dot),
    **_rows("conv conv_input_grad conv_filter_grad", Kind.CONVOLUTION, a.Convolution),
    **_rows("identity stop_gradient", Kind.MARKER),
    **_rows("composite", Kind.MARKER, a.Composite),
    **_rows("scan", Kind.CONTROL, a.Scan),
    **_rows("while", Kind.CONTROL, a.While),
    **_rows("cond", Kind.CONTROL, a.Branch),
    **_rows("solve det cholesky qr svd eigh", Kind.DECOMPOSITION),
    **_rows("call", Kind.CALL, a.Call),
}


def primitive(name: str) -> Primitive:
    """Ops on strings, and stages such as the exporter, have primitives of their own. Those have no traits."""
    return PRIMITIVES.get(name) or _rows(name, Kind.OTHER)[name]


def names_of(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, row in PRIMITIVES.items() if row.kind in kinds)
