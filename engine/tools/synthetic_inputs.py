"""Makes up inputs for benchmarks and comparisons, and finds the range that a graph allows its integer inputs."""

from __future__ import annotations

import shlex
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tfl.engine.graph.nodes import Graph, Node, Ref, error_at
from tfl.engine.program.dims import Shape, Sym, dimension_name, is_symbolic
from tfl.engine.program.dtypes import Array, DType, highest
from tfl.engine.program.ir import Origin, Tensor, ancestors
from tfl.engine.runtime.feeds import bind_dimensions, declared_dtype, declared_shape
from tfl.engine.runtime.lowering.step_program import Lowered, Mode, lower, sketch
from tfl.engine.tools.size_search import workable_sizes
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import TflError, suggest
from tfl.graphio.syntax.train_section import DEFAULT_BATCH_SIZE

_DEFAULT_SIZE = 8
_KEEP_EVERY_VALUE = ("identity", "cast", "reshape", "transpose", "broadcast")


class Choice(NamedTuple):
    sizes: dict[str, int]
    doubtful: dict[str, int]  # The made-up ones, if the graph fails on them and on all others that were tried.


_choices: WeakKeyDictionary[Graph, dict[object, Choice]] = WeakKeyDictionary()  # Each takes a trace of the graph.


def check_dimensions(graph: Graph, given: Mapping[str, int]) -> None:
    for name in given.keys() - graph.dimensions.keys() - open_sizes(graph, {}).keys():
        raise TflError(
            f"--dim names {name}, and there is no such dimension",
            help=suggest(name, graph.dimensions),
            code="unknown-name",
        )


def dimension_sizes(graph: Graph, given: Mapping[str, int]) -> dict[str, int]:
    """Sizes for all the named dimensions: as given, else a default's, else the batch size or 8. If the graph cannot
    take those, they are ones that it can, for its `null` axes too."""
    return dict(_chosen(graph, given).sizes)


def _chosen(graph: Graph, given: Mapping[str, int]) -> Choice:
    known, key = _choices.setdefault(graph, {}), tuple(given.items())
    if key not in known:
        known[key] = _choose(graph, given)
    return known[key]


def _choose(graph: Graph, given: Mapping[str, int]) -> Choice:
    check_dimensions(graph, given)
    given = {name: size for node in _with_defaults(graph) for name, size in _default_sizes(node).items()} | dict(given)
    shapes = [declared_shape(Ref(node)) for node in graph.nodes if node.op.name == "placeholder"]
    leading = {dimension_name(shape[0]) for shape in shapes if shape}
    widths = graph.document.widths  # Training has fixed those, by their placeholders.
    usual = {
        name: _batch_size(graph) if name in leading else widths.get(node.name, _DEFAULT_SIZE)
        for name, node in graph.dimensions.items()
    } | given
    free = {name: size for name, size in open_sizes(graph, usual).items() if name not in given}
    inner: list[object] = [size for shape in shapes for size in (shape or ())[1:]]
    later = {size.name for size in inner if isinstance(size, Sym)}

    def misfit(changes: Mapping[str, int]) -> str | None:
        sizes = usual | dict(changes)
        try:
            outputs = [graph.require(name, "outputs") for name in graph.outputs]
            lower(graph, outputs, _blanks(graph, outputs, {}, sizes), Mode(sizes=tuple(sizes.items())))
        except TflError as error:
            return error.first.message
        return None

    found = workable_sizes(list(free), [name for name in free if name in later], misfit, len(graph.nodes))
    return Choice(usual | (found or {}), free if found is None else {})


def open_sizes(graph: Graph, sizes: Mapping[str, int]) -> dict[str, int]:
    """Every size that the placeholders leave open, named or `null`, with the value that made-up inputs give it."""
    found: dict[str, int] = {}
    for ref in (Ref(node) for node in graph.nodes if node.op.name == "placeholder"):
        if shape := declared_shape(ref):
            pairs: Iterable[tuple[object, int]] = zip(shape, concrete_shape(graph, ref, sizes), strict=True)
            found |= {size.name: value for size, value in pairs if isinstance(size, Sym) and size.name}
    return found


def _with_defaults(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.name == "placeholder" and node.args.get("default") is not None]


def _default_sizes(placeholder: Node) -> dict[str, int]:
    default = placeholder.args["default"]
    shape = (declared_shape(default) or ()) if isinstance(default, Ref) else np.shape(np.array(default, object))
    sizes = zip(map(dimension_name, declared_shape(Ref(placeholder)) or ()), shape, strict=False)
    return {name: size for name, size in sizes if name and not is_symbolic(size)}


def _batch_size(graph: Graph) -> int:
    return (graph.document.train and graph.document.train.batch_size) or DEFAULT_BATCH_SIZE


def concrete_shape(graph: Graph, ref: Ref, sizes: Mapping[str, int]) -> Shape:
    shape = declared_shape(ref)
    if shape is None:
        raise error_at(
            ref.node,
            f"{ref.name} has no shape, so no input can be made up for it",
            "give it a shape, or feed it",
            "missing-feed",
        )
    defaults = [_batch_size(graph), *[_DEFAULT_SIZE] * len(shape)]
    return tuple(
        sizes.get(size.name or "", defaults[axis]) if isinstance(size, Sym) else size for axis, size in enumerate(shape)
    )


def blank_inputs(
    graph: Graph, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], dims: Mapping[str, int]
) -> dict[Ref, Array]:
    """Ones, which take no memory, for each placeholder that is needed and not fed, or whose default has other sizes."""
    sizes = bind_dimensions({ref: value.shape for ref, value in feeds.items()}, dimension_sizes(graph, dims))
    return _blanks(graph, fetches, feeds, sizes)


def _blanks(
    graph: Graph, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], sizes: Mapping[str, int]
) -> dict[Ref, Array]:
    outgrown = [node for node in _with_defaults(graph) if not _default_sizes(node).items() <= sizes.items()]
    refs = [Ref(node) for node in (*graph.placeholders(fetches, feeds), *outgrown) if Ref(node) not in feeds]
    return {ref: np.broadcast_to(np.ones((), declared_dtype(ref)), concrete_shape(graph, ref, sizes)) for ref in refs}


def generate_inputs(
    graph: Graph, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], dims: Mapping[str, int], mode: Mode, seed: int
) -> dict[Ref, Array]:
    """`feeds`, and seeded values for the other placeholders that `fetches` need."""
    blanks, graph.makes_up_classes = blank_inputs(graph, fetches, feeds, dims), True
    if blanks and (doubtful := _chosen(graph, dims).doubtful):
        _require_fit(graph, fetches, {**feeds, **blanks}, mode, doubtful)
    bounds: dict[Ref, int] = {}
    if any(blank.dtype.kind in "iu" for blank in blanks.values()):
        # An update adds no indices to those of its loss, and is most of the work of lowering.
        forward = [ref.node.args["loss"] if ref.node.op.name == "minimize" else ref for ref in fetches]
        lowered, _ = lower(graph, forward, {**feeds, **blanks}, mode)
        lowered = sketch(graph, forward, {**feeds, **blanks}, mode) if lowered.interlude else lowered
        bounds = _loose_bounds(lowered) | {ref: count for ref, (count, _) in index_bounds(lowered).items()}
    generated = {}
    for ref, blank in blanks.items():
        generator = np.random.default_rng([seed, *ref.name.encode()])
        try:
            # A model multiplies `1 - mask` by a huge number, so that any other value gives NaN.
            is_mask = "mask" in ref.name.lower() and blank.dtype.kind in "iu" and ref not in bounds
            generated[ref] = blank.copy() if is_mask else _draw(generator, blank.shape, blank.dtype, bounds.get(ref))
        except MemoryError:
            raise error_at(
                ref.node, f"there is not enough memory for {ref.name}", "use a smaller --dim", "memory"
            ) from None
    return {**feeds, **generated}


def widened(inputs: Mapping[Ref, Array], given: Container[Ref]) -> dict[Ref, Array]:
    """The made-up floats spread from 0.1 to 10,000, evenly in their logarithms.

    Trees and bins take measurements, so all of the usual floats may lie on one side of every threshold.
    """
    return {
        ref: np.asarray(10 ** (5 * x.astype(np.float64) - 1)).astype(x.dtype)
        if is_float(x.dtype) and ref not in given
        else x
        for ref, x in inputs.items()
    }


def _require_fit(
    graph: Graph, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode, made_up: Mapping[str, int]
) -> None:
    try:
        lower(graph, fetches, feeds, mode)
    except TflError as error:
        flags = shlex.join(word for name, size in made_up.items() for word in ("--dim", f"{name}={size}"))
        help = f"the sizes were made up, as {flags}; give those that the model takes with --dim, or --feed an input"
        raise TflError(error.first.message, error.first.location, help, error.first.code, error.first.node) from None


def _draw(generator: np.random.Generator, shape: Shape, dtype: DType, bound: int | None) -> Array:
    if is_float(dtype):
        return np.asarray(np.minimum(generator.random(shape).astype(dtype), np.nextafter(dtype.type(1), dtype.type(0))))
    # An integer that is no index may be a divisor or a count, so it is small and not 0.
    low, high = (0, 2) if dtype.kind == "b" else (1, 4) if bound is None else (0, max(bound, 1))
    return np.asarray(
        generator.integers(low, min(high, int(highest(dtype)) + 1) if dtype.kind in "iu" else high, shape)
    ).astype(dtype)


def _ranges(lowered: Lowered) -> list[tuple[Tensor, int, Origin | None]]:
    """The tightest come last."""
    return sorted((entry for entry in lowered.checks.ranges if not is_symbolic(entry[1])), key=lambda entry: -entry[1])


def index_bounds(lowered: Lowered) -> dict[Ref, tuple[int, Origin | None]]:
    """The feeds whose every element is used as an index or label, each with the count that it must stay below."""
    fed = {tensor: ref for ref, tensor in lowered.feeds.items()}
    bounds: dict[Ref, tuple[int, Origin | None]] = {}
    for tensor, count, origin in _ranges(lowered):
        while tensor.producer and tensor.prim in _KEEP_EVERY_VALUE:
            tensor = tensor.producer.inputs[0]
        if tensor in fed:
            bounds[fed[tensor]] = (count, origin)
    return bounds


def _loose_bounds(lowered: Lowered) -> dict[Ref, int]:
    """Cautious bounds for the feeds from which indices are computed."""
    bounds: dict[Ref, int] = {}
    for tensor, count, _ in _ranges(lowered):
        used: set[Tensor] = {operand for instr in ancestors([tensor]) for operand in instr.inputs}
        bounds |= {ref: count // 2 for ref, fed in lowered.feeds.items() if fed in used}
    return bounds
