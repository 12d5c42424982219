"""Finds attention, `softmax(f(q k)) v`, and its gradient, and gives them primitives that never store the scores.

`f` is any elementwise function, such as a scale, a mask and a bias. The *grid* is the shape of the scores without its
axes of size 1, and its last axis is the keys. Its other axes are *rows* if only the queries have them. An operand's
labels count in the grid's axes, and its one further axis is DEPTH.

    scores       A product onto the grid. Neither it nor anything elementwise of it gets memory.
    attend       Takes the logits and the values. Gives the result, and each row's largest logit and sum of powers.
    attend_back  Takes the logits, their largest, and pairs of a weight on the grid and an operand. Gives each product.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tfl.devices.compiler.loops.attention_nests import DEPTH, FEW_QUERIES, SHORTEST_DEPTH
from tfl.devices.compiler.loops.index import is_long
from tfl.devices.compiler.target import Target
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.elementwise import select
from tfl.engine.program.ir import Instr, Program, Tensor, behind, emit, on_behalf_of, substituted, users_in
from tfl.engine.program.open_sizes import divides, is_open, same, typical
from tfl.engine.program.primitives import Labels

_LEAST_KEYS = 32  # Fewer scores than this lie in a cache anyway.
_MOST_STEPS = 48  # Elementwise ones on the grid, forward and backward, which bounds the kernel's size.
_MOST_DEPTH = 512  # Bounds the kernel's scratch memory.
_MOST_GPU_DEPTH, _LEAST_GPU_GROUP = 128, 64


_Users = Mapping[Tensor, list[Instr]]


class _Side(NamedTuple):
    """An operand or the result of a product, other than the one on the grid."""

    tensor: Tensor
    labels: Labels  # Of its axes that are longer than 1.

    @property
    def squeezed(self) -> Tensor:
        return p.reshape(self.tensor, _long(self.tensor.shape))


class _Sink(NamedTuple):
    """A product that sums over the grid's keys or its rows."""

    weight: Tensor
    operand: _Side
    result: _Side


class _Softmax(NamedTuple):
    logits: Tensor
    largest: Tensor
    powers: Tensor
    total: Tensor
    result: Tensor


def fuse_attention(program: Program, target: Target) -> Program:
    candidates = list(filter(None, map(_softmax, program.instrs)))
    users = users_in(program) if candidates else {}
    replacements: dict[Tensor, Tensor] = {}
    for softmax in candidates:
        forward = _forward(softmax, users)
        if forward and _suits(forward, target) and (dot := forward.mixing.result.tensor.producer):
            with on_behalf_of(dot.origin):
                found = _fused(forward, users, program.outputs)
            replacements |= found if replacements.keys().isdisjoint(found) else {}
    return (replacements and substituted(program, replacements)) or program


def _long(shape: Shape) -> Shape:
    return tuple(filter(is_long, shape))


def _operands(x: Tensor, prim: str) -> Sequence[Tensor]:
    """Empty unless `prim` made it."""
    return x.producer.inputs if x.producer and x.prim == prim else ()


def _is_of_rows(x: Tensor, kind: str, terms: Tensor) -> bool:
    """Whether it is a reduction of `terms` along their last axis."""
    attrs = {"kind": kind, "axes": (terms.rank - 1,)}
    return x.producer is not None and x.producer.inputs == (terms,) and x.producer.attrs == attrs


def _is_number(x: Tensor, number: float) -> bool:
    return x.prim == "constant" and x.value is not None and x.size == 1 and x.value.item() == number


def _softmax(instr: Instr) -> _Softmax | None:
    if instr.prim not in ("multiply", "divide") or instr.output.dtype != FLOAT32 or not instr.output.rank:
        return None
    powers, total = instr.inputs[::-1] if instr.prim == "multiply" and instr.inputs[1].prim == "exp" else instr.inputs
    if instr.prim == "multiply":
        one, total = _operands(total, "divide") or (total, total)
        if not _is_number(one, 1):
            return None
    for shifted in _operands(powers, "exp"):
        logits, largest = _operands(shifted, "subtract") or (shifted, shifted)
        if all(same(x.shape, p.kept_shape(logits.shape, [logits.rank - 1])) for x in (largest, total)):
            largest, total = behind(largest, "reshape"), behind(total, "reshape")
            if _is_of_rows(largest, "maximum", logits) and _is_of_rows(total, "add", powers):
                return _Softmax(logits, largest, powers, total, instr.output)
    return None


def _keeps_the_grid(instr: Instr, x: Tensor) -> bool:
    """Whether each element of its result comes from the element at the same place in `x`."""
    is_alike = same(instr.output.size, x.size) and same(instr.output.shape[-1:], x.shape[-1:])
    return is_alike and (instr.prim.is_elementwise or instr.prim == "reshape")


def _productbehind(logits: Tensor) -> Instr | None:
    pending = [logits]
    for _ in range(_MOST_STEPS):
        if pending and (made := pending.pop(0).producer):
            if made.prim == "dot":
                return made
            pending += [x for x in made.inputs if _keeps_the_grid(made, x)]
    return None


def _sides(dot: Instr, on_grid: int, grid: Shape) -> list[_Side] | None:
    """The other two of a product's operands and result, if the one at `on_grid` lies on the grid."""
    tensors = [*dot.inputs, dot.output]
    axes = [
        {label: size for label, size in zip(labels, x.shape, strict=True) if is_long(size)}
        for labels, x in zip(dot.attrs["labels"], tensors, strict=True)
    ]
    place = {label: i for i, label in enumerate(axes[on_grid])}
    depths = {label: size for own in axes for label, size in own.items() if label not in place}
    if not same(_long(tensors[on_grid].shape), grid) or len(depths) != 1 or dot.output.dtype != FLOAT32:
        return None
    (depth,) = depths.values()
    if is_open(depth) or not divides(SHORTEST_DEPTH, depth) or depth > _MOST_DEPTH:
        return None
    return [_Side(tensors[i], tuple(place.get(label, DEPTH) for label in axes[i])) for i in range(3) if i != on_grid]


def _spread_from(sources: Sequence[Tensor], users: _Users) -> tuple[set[Tensor], list[Instr]]:
    """All that is elementwise of the sources, and the other instructions that use any of it."""
    found, exits, pending = set(sources), dict[Instr, None](), list(sources)
    while pending and len(found) <= _MOST_STEPS:
        for user in users[x := pending.pop()]:
            if not _keeps_the_grid(user, x):
                exits[user] = None
            elif user.output not in found:
                found.add(user.output)
                pending.append(user.output)
    return found, [] if pending else sorted(exits, key=lambda instr: instr.serial)


def _sinks(exits: Sequence[Instr], on_grid: set[Tensor], grid: Shape) -> Iterator[_Sink]:
    for instr in exits:
        positions = [i for i, x in enumerate(instr.inputs) if x in on_grid]
        if instr.prim == "dot" and len(positions) == 1 and (sides := _sides(instr, positions[0], grid)):
            yield _Sink(instr.inputs[positions[0]], *sides)


def _without_nan(weight: Tensor) -> Tensor | None:
    """`x`, if the weight is `where(isnan(x), 0, x)`, with which exporters make a wholly masked row 0."""
    is_nan, zero, x = _operands(weight, "select") or (weight,) * 3
    return x if _is_number(zero, 0) and _operands(is_nan, "not_equal") == (x, x) else None


def _vanishes_with(x: Tensor, powers: Tensor) -> bool:
    """Whether it is 0 wherever `powers` is, so that what a mask hides can be skipped."""
    if x is powers or _is_number(x, 0) or x.producer is None:
        return x is powers or _is_number(x, 0)
    operands = [operand for operand in x.producer.inputs if same(operand.size, x.size) or _is_number(operand, 0)]
    if x.prim in ("multiply", "negative", "reshape", "cast"):
        return any(_vanishes_with(operand, powers) for operand in operands)
    needed = {"divide": slice(1), "select": slice(1, 3), "add": slice(2), "subtract": slice(2)}.get(x.producer.prim)
    return needed is not None and all(_vanishes_with(operand, powers) for operand in x.producer.inputs[needed])


def _scores(sides: Sequence[_Side], grid: Shape, like: Tensor) -> Tensor:
    scores = emit("scores", [side.squeezed for side in sides], FLOAT32, grid, labels=tuple(s.labels for s in sides))
    return p.reshape(scores, like.shape)


def _with_depth_last(side: _Side) -> _Side:
    """A new tensor for the same result, which a kernel can write in vectors."""
    sizes = dict(zip(side.labels, _long(side.tensor.shape), strict=True))
    labels = tuple(sorted(side.labels, key=lambda label: label == DEPTH))
    return _Side(Tensor(FLOAT32, tuple(map(sizes.__getitem__, labels))), labels)


def _laid_out_like(side: _Side, model: _Side) -> Tensor:
    return p.reshape(p.transpose(side.tensor, list(map(side.labels.index, model.labels))), model.tensor.shape)


class _Forward(NamedTuple):
    softmax: _Softmax
    grid: Shape
    scores: Tensor
    queries: _Side
    keys: _Side
    mixing: _Sink  # Of the weights and the values.
    hides_nan: bool

    @property
    def rows(self) -> Labels:
        return tuple(axis for axis in range(len(self.grid)) if axis not in self.keys.labels)

    def fits(self, sink: _Sink) -> bool:
        """Whether it sums over the keys into something like the queries, or the other way round."""
        sides = [set(self.queries.labels), set(self.keys.labels)]
        return [set(sink.operand.labels), set(sink.result.labels)] in (sides, sides[::-1])


def _forward(softmax: _Softmax, users: _Users) -> _Forward | None:
    product = _productbehind(softmax.logits)
    if not product or typical(softmax.logits.shape[-1]) < _LEAST_KEYS or typical(product.output.size) == 0:
        return None
    grid = _long(product.output.shape)
    on_grid, exits = _spread_from([product.output], users)
    sides, mixing = _sides(product, 2, grid), next(_sinks(exits, on_grid, grid), None)
    if not sides or not mixing:
        return None
    queries, keys = sorted(sides, key=lambda side: len(grid) - 1 in side.labels)
    weight = behind(mixing.weight, "reshape", "cast")
    found = _Forward(softmax, grid, product.output, queries, keys, mixing, _without_nan(weight) is not None)
    mixes_keys = len(queries.labels) == len(grid) and len(grid) - 1 in mixing.operand.labels and found.fits(mixing)
    is_softmax = behind(_without_nan(weight) or weight, "reshape", "cast") is softmax.result
    return found if mixes_keys and is_softmax and len(grid) - 1 not in queries.labels else None


def _suits(f: _Forward, target: Target) -> bool:
    """A GPU's kernel keeps its results in registers. With few queries it would idle, and the scores are few."""
    if not target.is_gpu:
        return True
    depths = [side.squeezed.shape[side.labels.index(DEPTH)] for side in (f.queries, f.mixing.operand)]
    queries = max((typical(f.grid[axis]) for axis in f.rows), default=1)
    return max(depths) <= _MOST_GPU_DEPTH and queries >= FEW_QUERIES and target.group_size >= _LEAST_GPU_GROUP


def _fused(f: _Forward, users: _Users, outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """What stands in for the scores and for all that is summed from them. It is empty unless each use is understood."""
    logits, result = p.reshape(f.softmax.logits, f.grid), _with_depth_last(f.mixing.result)
    largest, total = Tensor(FLOAT32, f.grid[:-1]), Tensor(FLOAT32, f.grid[:-1])
    attrs = {"rows": f.rows, "labels": (f.mixing.operand.labels, result.labels)}
    Instr("attend", [logits, f.mixing.operand.squeezed], [result.tensor, largest, total], attrs)
    if f.hides_nan:
        is_seen = p.reshape(p.transpose(total > 0, result.labels[:-1]), (*result.tensor.shape[:-1], 1))
        result = result._replace(tensor=select(is_seen, result.tensor, 0))
    found = {
        f.scores: _scores([f.queries, f.keys], f.grid, f.scores),
        f.mixing.result.tensor: _laid_out_like(result, f.mixing.result),
        f.softmax.largest: p.reshape(largest, f.softmax.largest.shape),
        f.softmax.total: p.reshape(total, f.softmax.total.shape),
    }
    slope = _slope_of_weights(f.mixing, users, f.grid)
    on_grid, exits = _spread_from([f.scores, *(slope[:1] if slope else ())], users)
    found |= _for_slope(*slope, f.softmax, result, exits, f.grid) if slope else {}
    sinks = [sink for sink in _sinks(exits, on_grid, f.grid) if sink.result.tensor not in found]
    if sinks and all(f.fits(sink) and _vanishes_with(sink.weight, f.softmax.powers) for sink in sinks):
        found |= _backward(f, sinks, logits, largest)
    is_whole = bool(exits) and all(instr.output in found for instr in exits) and on_grid.isdisjoint(outputs)
    return found if is_whole else {}


def _backward(f: _Forward, sinks: Sequence[_Sink], logits: Tensor, largest: Tensor) -> dict[Tensor, Tensor]:
    pairs = [(sink, _with_depth_last(sink.result)) for sink in sinks]
    operands = [x for sink in sinks for x in (p.reshape(sink.weight, f.grid), sink.operand.squeezed)]
    labels = tuple(side.labels for sink, result in pairs for side in (sink.operand, result))
    results = [result.tensor for _, result in pairs]
    Instr("attend_back", [logits, largest, *operands], results, {"rows": f.rows, "labels": labels})
    return {sink.result.tensor: _laid_out_like(result, sink.result) for sink, result in pairs}


def _slope_of_weights(forward: _Sink, users: _Users, grid: Shape) -> tuple[Tensor, list[_Side]] | None:
    """The gradient at the softmax's result: the product of the gradient at the attention's result and the values."""
    for user in users[forward.operand.tensor]:
        sides = _sides(user, 2, grid) if user.prim == "dot" else None
        if sides and sides[1] == forward.operand and sides[0].labels == forward.result.labels:
            return user.output, sides
    return None


def _for_slope(
    slope: Tensor, sides: Sequence[_Side], softmax: _Softmax, result: _Side, exits: Sequence[Instr], grid: Shape
) -> dict[Tensor, Tensor]:
    """The softmax's gradient needs the sum of `slope * weights` over the keys. It equals that of `gradient * result`
    over their depth, which needs no scores."""
    found = {slope: _scores(sides, grid, slope)}
    for instr in exits:
        factors = {behind(x, "reshape", "cast") for x in _operands(instr.inputs[0], "multiply")}
        if factors == {slope, softmax.result} and _is_of_rows(instr.output, "add", instr.inputs[0]):
            total = p.dot(sides[0].squeezed, result.tensor, sides[0].labels, result.labels, range(len(grid) - 1))
            found[instr.output] = p.reshape(total, instr.output.shape)
    return found
