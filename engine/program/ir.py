"""Tensors, instructions and programs.

Every tensor knows the instruction that made it, so a program is whatever lies between some inputs and some
outputs. Instructions are numbered as they are made, which is always a valid order to run them in.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from tfl.engine.program.dims import Shape, format_shape, is_symbolic
from tfl.engine.program.dtypes import STRING, Array, DType, dtype_name
from tfl.engine.program.open_sizes import names_in
from tfl.engine.program.registry import Kernel, Primitive, primitive
from tfl.graphio.diagnostics import Location


class Origin:
    """The node in the user's file that a tensor or instruction belongs to."""

    __slots__ = ("beside", "device", "label", "location", "name")

    def __init__(self, name: str, label: str, location: Location | None, device: str | None = None) -> None:
        self.name = name
        self.label = label  # What messages call it: its name, or its text if the name is automatic.
        self.location = location
        self.device = device
        self.beside: Origin | None = None  # The variable whose update this part of a node computes.


class Known(IntEnum):
    """The earliest moment at which a tensor's value can be computed."""

    ALWAYS = 0
    WHEN_FED = 1
    WHEN_RUN = 2


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def apply(self: Tensor, other: Operand) -> Tensor:
        return Tensor.elementwise(name, other, self) if reflected else Tensor.elementwise(name, self, other)

    return apply


class Tensor:
    """A value in a program. `==` is identity, so that tensors can be keys; `elementwise` compares values."""

    __slots__ = ("dtype", "known", "origin", "producer", "shape", "value", "weak")
    __array_ufunc__ = None  # So that numpy's scalars defer to the operators below.
    # What those operators call. `elementwise.py` sets it, since that module needs this class.
    elementwise: ClassVar[Callable[..., Tensor]]

    def __init__(self, dtype: DType, shape: Shape, weak: bool = False, known: Known = Known.WHEN_RUN) -> None:
        self.dtype = dtype
        self.shape = shape
        self.weak = weak  # A literal: held at 64 bits, it takes the type of the tensor that it meets.
        self.known = known
        self.producer: Instr | None = None
        self.origin: Origin | None = None
        self.value: Array | None = None  # A constant's value, or one that folding has found.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def prim(self) -> Primitive | None:
        return self.producer.prim if self.producer else None

    def like(self) -> Tensor:
        """A new tensor of this type, about whose value nothing is known."""
        return Tensor(self.dtype, self.shape, self.weak)

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}{format_shape(self.shape)}"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("floormod")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Tensor:
        return Tensor.elementwise("negative", self)

    def __invert__(self) -> Tensor:
        return Tensor.elementwise("not", self)


def has_symbolic_size(tensor: Tensor) -> bool:
    """In its shape, or as an element."""
    held = tensor.value.flat if tensor.value is not None and tensor.value.dtype == object else ()
    return any(map(is_symbolic, (*tensor.shape, *held)))


Operand = Tensor | float
Gradients = Sequence[Tensor | None]
_ALWAYS = Known.ALWAYS
_serials = itertools.count()
current_origin: ContextVar[Origin | None] = ContextVar("current_origin", default=None)


class Instr:
    __slots__ = ("attrs", "inputs", "origin", "outputs", "prim", "serial")

    def __init__(self, prim: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], attrs: dict[str, Any]) -> None:
        self.prim = prim if isinstance(prim, Primitive) else primitive(prim)
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.attrs = attrs
        self.origin = current_origin.get()
        self.serial = next(_serials)
        known = _ALWAYS
        for tensor in inputs:  # Twice as quick as `max`, and every pass makes every instruction anew.
            if tensor.known > known:
                known = tensor.known
        for output in outputs:
            output.producer = self
            output.known = known

    @property
    def open_dimensions(self) -> frozenset[str]:
        """Those in its results' shapes and in its attributes."""
        return names_in(
            [*(size for tensor in self.outputs for size in tensor.shape), *_leaves(list(self.attrs.values()))]
        )

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def apply(self, rule: Callable[..., Any], *first: Any) -> Any:
        """Calls one of its primitive's rules."""
        return rule(*first, self.outputs if self.prim.gives_list else self.outputs[0], *self.inputs, **self.attrs)

    @property
    def carried(self) -> int:
        """How many of a loop's first operands and results are its state."""
        return int(self.attrs.get("carried", 0))

    @property
    def sliced(self) -> int:
        """How many operands, after the state, a scan takes one slice at a time."""
        return int(self.attrs.get("sliced", 0))

    @property
    def body_operands(self) -> tuple[Tensor, ...]:
        """The operands that the bodies' parameters stand for: all but a branch's predicate."""
        return self.inputs[1:] if self.prim == "cond" else self.inputs


def _leaves(part: Any) -> list[Any]:
    return [leaf for item in part for leaf in _leaves(item)] if isinstance(part, tuple | list) else [part]


def next_serial() -> int:
    """Every instruction made from now on has a higher number than this."""
    return next(_serials)


@contextlib.contextmanager
def on_behalf_of(origin: Origin | None) -> Iterator[None]:
    token = current_origin.set(origin)
    try:
        yield
    finally:
        current_origin.reset(token)


def emit(prim: str, inputs: Sequence[Tensor], dtype: DType, shape: Shape, weak: bool = False, **attrs: Any) -> Tensor:
    Instr(prim, inputs, (result := Tensor(dtype, tuple(shape), weak),), attrs)
    return result


def emit_like(prim: str, x: Tensor, shape: Sequence[int], *others: Tensor, **attrs: Any) -> Tensor:
    """An instruction whose result has the type of its first operand."""
    return emit(prim, (x, *others), x.dtype, tuple(shape), x.weak, **attrs)


def kernel_for(instr: Instr, **replaced: Any) -> Kernel:
    """Its primitive's reference, as a function of the operands' values. Some attributes may be `replaced`."""
    prim = instr.prim
    if prim.specialize:
        kernel = prim.specialize(instr)
    else:
        assert prim.reference, prim
        out = instr.outputs if prim.gives_list else instr.output
        kernel = functools.partial(prim.reference, out, **instr.attrs | replaced)
    if instr.output.dtype.kind == "T" and not prim.gives_list:  # numpy would hand back a bare str.
        return lambda *values: np.asarray(kernel(*values), STRING)
    return kernel


def constant(value: Any, dtype: DType | None = None, weak: bool = False) -> Tensor:
    """A constant. Symbolic sizes stay in an array of objects, whatever `dtype` says."""
    array = np.asarray(value)
    if dtype is not None and array.dtype != dtype and array.dtype != object:
        with np.errstate(over="ignore"):
            array = array.astype(dtype)
    tensor = emit("constant", (), dtype or array.dtype, array.shape, weak)
    tensor.value = array
    return tensor


def operand(x: Tensor) -> Tensor:
    """The first operand of the instruction that made it."""
    assert x.producer
    return x.producer.inputs[0]


def behind(x: Tensor, *prims: str) -> Tensor:
    """Follows first operands back for as long as one of `prims` made the tensor."""
    while x.prim in prims:
        x = operand(x)
    return x


def ancestors(outputs: Iterable[Tensor], stop: Container[Tensor] = (), since: int = -1) -> list[Instr]:
    """The instructions that `outputs` need, in order, but none behind `stop` or numbered below `since`."""
    found: dict[int, Instr] = {}
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        instr = tensor.producer
        if instr is not None and instr.serial >= since and instr.serial not in found and tensor not in stop:
            found[instr.serial] = instr
            pending += instr.inputs
    return list(map(found.__getitem__, sorted(found)))


class Program:
    """A pure function from `inputs` to `outputs`."""

    __slots__ = ("inputs", "instrs", "outputs")

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], instrs: list[Instr] | None = None) -> None:
        """`instrs` saves finding them, for a caller that has just those that the outputs need, in order."""
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.instrs = ancestors(outputs, set(inputs)) if instrs is None else instrs

    def used_inputs(self) -> list[bool]:
        used = {tensor for instr in self.instrs for tensor in instr.inputs}.union(self.outputs)
        return [tensor in used for tensor in self.inputs]


def bodies(instr: Instr) -> list[Program]:
    """The programs inside a `scan`, `while` or `cond`."""
    return instr.attrs.get("bodies", [])  # type: ignore[no-any-return]


def all_instrs(program: Program) -> Iterator[Instr]:
    for instr in program.instrs:
        yield instr
        for body in instr.attrs.get("bodies", ()):
            yield from all_instrs(body)


def copy_instr(instr: Instr, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    outputs = Instr(instr.prim, inputs, tuple(map(Tensor.like, instr.outputs)), instr.attrs).outputs
    if instr.prim == "constant":
        outputs[0].value = instr.output.value
    return outputs


def with_bodies(instr: Instr, inputs: list[Tensor], new_bodies: list[Program]) -> Sequence[Tensor]:
    if not new_bodies:
        return copy_instr(instr, inputs)
    return Instr(instr.prim, inputs, [x.like() for x in instr.outputs], {**instr.attrs, "bodies": new_bodies}).outputs


Rewrite = Callable[[Instr, list[Tensor]], Sequence[Tensor]]


def replay(program: Program, inputs: Sequence[Tensor], rewrite: Rewrite = copy_instr) -> list[Tensor]:
    """Applies `program` to other tensors, letting `rewrite` stand in for each instruction."""
    new = dict(zip(program.inputs, inputs, strict=True))
    with on_behalf_of(None):
        for instr in program.instrs:
            current_origin.set(instr.origin)
            results = rewrite(instr, list(map(new.__getitem__, instr.inputs)))
            if len(results) == 1 == len(instr.outputs):
                new[instr.outputs[0]] = results[0]
            else:  # Some of them may be inputs of the program.
                for output, result in zip(instr.outputs, results, strict=True):
                    new.setdefault(output, result)
    return [new[tensor] for tensor in program.outputs]


def rewritten(program: Program, rewrite: Rewrite) -> Program:
    inputs = [tensor.like() for tensor in program.inputs]
    return Program(inputs, replay(program, inputs, rewrite))


def rewritten_throughout(program: Program, rewrite: Rewrite, only: Callable[[Instr], bool] | None = None) -> Program:
    """In its loops and branches too. `rewrite` sees only the instructions that have no bodies, and of those `only`
    some. If there are none such, the program itself is the result, which saves copying it."""

    def visit(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        if "bodies" in instr.attrs:
            return with_bodies(instr, inputs, [rewritten(body, visit) for body in bodies(instr)])
        return (rewrite if only is None or only(instr) else copy_instr)(instr, inputs)

    return rewritten(program, visit) if only is None or any(map(only, all_instrs(program))) else program


def substituted(program: Program, replacements: Mapping[Tensor, Tensor]) -> Program | None:
    """With other tensors, which may be made of any of its own, in place of some. None if that would make a circle."""
    new = {tensor: tensor.like() for tensor in program.inputs}
    begun: set[Tensor] = set()
    pending = [instr.outputs[0] for instr in reversed(program.instrs)]  # The old order stays as far as it can.
    with on_behalf_of(None):
        while pending:
            tensor = pending.pop()
            if tensor in new:
                continue
            assert tensor.producer
            needs = [replacements[tensor]] if tensor in replacements else tensor.producer.inputs
            if not all(map(new.__contains__, needs)):
                if tensor in begun:
                    return None
                begun.add(tensor)
                pending += [tensor, *(other for other in reversed(needs) if other not in new)]
            elif tensor in replacements:
                new[tensor] = new[replacements[tensor]]
            else:
                current_origin.set(tensor.producer.origin)
                results = copy_instr(tensor.producer, list(map(new.__getitem__, needs)))
                for output, result in zip(tensor.producer.outputs, results, strict=True):
                    new.setdefault(output, result)
    return Program([new[tensor] for tensor in program.inputs], [new[tensor] for tensor in program.outputs])


def users_in(program: Program) -> Mapping[Tensor, list[Instr]]:
    users: dict[Tensor, list[Instr]] = defaultdict(list)
    for instr in program.instrs:
        for tensor in instr.inputs:
            own = users[tensor]
            if not own or own[-1] is not instr:
                own.append(instr)
    return users
