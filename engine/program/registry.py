"""What a primitive is: a name, with the rules that every stage needs beside it.

Each is declared once, in the module of its family, next to the function that emits it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import Any

from tfl.engine.program.dtypes import Family

Kernel = Callable[..., Any]  # From the operands' arrays to the result's.
PRIMITIVES: dict[str, Primitive] = {}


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
    OTHER = auto()


@dataclass(eq=False, repr=False)
class Primitive(str):
    """Making one declares it. It is equal to its name, so a pass can ask `instr.prim == "dot"`.

    Its rules take `(out, *operands, **attributes)`, where `out` is the result's Tensor.
    """

    name: str
    kind: Kind = Kind.OTHER
    attributes: Mapping[str, Any] | None = field(default_factory=dict)  # Their types. None lets anything through.
    _: KW_ONLY
    # What it means, with numpy arrays for the operands. Constant folding and the numpy device both run this.
    reference: Kernel | None = None
    specialize: Callable[[Any], Kernel] | None = None  # Instead, a function from an Instr to its Kernel.
    # It first takes the gradient at the result, and gives one for each operand, which may still be broadcast.
    gradient: Callable[..., Any] | None = None
    flops: Callable[..., int] | None = None  # Of a contraction. Others count by their kind and size.
    shapes_fit: Callable[..., bool] | None = None  # For the verifier.
    types_fit: Callable[..., bool] | None = None  # Likewise, of dtypes alone. By default they must all be equal.
    compiles: bool = False  # Generated kernels can run it. Otherwise it falls back to numpy.
    folds: bool = True  # It may be computed while the program is built, if it has a reference.
    gives_list: bool = False  # `out`, its gradient and the reference's result are then lists.
    accepts: Family | None = None  # For an elementwise function, the one type of all its operands.
    compares: bool = False  # Its result is boolean.
    commutes: bool = False  # On anything but strings.

    def __new__(cls, name: str, *_: object, **__: object) -> Primitive:
        return super().__new__(cls, name)

    def __post_init__(self) -> None:
        self.folds = self.folds and bool(self.reference or self.specialize)
        self.is_source = self.kind is Kind.SOURCE
        self.is_elementwise = self.kind is Kind.ELEMENTWISE
        self.is_view = self.kind is Kind.VIEW
        self.is_marker = self.kind is Kind.MARKER
        self.is_convolution = self.kind is Kind.CONVOLUTION
        self.needs_no_kernel = self.is_source or self.is_view  # Whatever reads it can find the elements itself.
        PRIMITIVES[self.name] = self

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return primitive, (self.name,)


def any_types(*_: object) -> bool:
    return True


def keeps_shape(out: Any, x: Any, *_: object, **__: object) -> bool:
    return bool(out.shape == x.shape)


def primitive(name: str) -> Primitive:
    """A stage such as the exporter may emit primitives that only it reads. Those need no declaration."""
    return PRIMITIVES.get(name) or Primitive(name, attributes=None, types_fit=any_types)


def names_of(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, prim in PRIMITIVES.items() if prim.kind in kinds)
