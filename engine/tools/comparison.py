"""Runs two sessions on the same inputs, and finds the first node at which they part."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Graph, Node, Ref, is_automatic, needed_by
from tfl.engine.program.dims import format_shape
from tfl.engine.program.dtypes import Array, dtype_name
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.tools.synthetic_inputs import generate_inputs, widened
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import TflError


class Tolerance(NamedTuple):
    relative: float = 1e-4
    absolute: float = 1e-5
    of_largest: bool = False  # `relative` is of the tensor's largest value, as suits sums that were reordered.
    across_types: bool = False  # Numbers of different types are compared by their values.
    floats_only: bool = False  # Rounding may tip a near tie, so a choice such as an argmax is judged by its scores.


class Difference(NamedTuple):
    name: str
    node: Node
    description: str


def describe_difference(a: Any, b: Any, tolerance: Tolerance) -> str | None:
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return next(filter(None, (describe_difference(x, y, tolerance) for x, y in zip(a, b, strict=True))), None)
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return None if a is b else "they give different numbers of results"
    if tolerance.across_types and a.dtype != b.dtype and "T" not in (a.dtype.kind, b.dtype.kind):
        common = np.float64 if is_float(a.dtype) or is_float(b.dtype) else np.int64
        a, b = a.astype(common), b.astype(common)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return " against ".join(f"{dtype_name(x.dtype)} {format_shape(x.shape)}" for x in (a, b))
    wrong, gaps = np.asarray(a != b) & (not tolerance.floats_only), np.zeros(a.shape)
    if is_float(a.dtype):
        with np.errstate(all="ignore"):
            largest = float(np.abs(a[np.isfinite(a)]).max(initial=0)) if tolerance.of_largest else 0
            wide = [x.astype(np.float64) for x in (a, b)]
            wrong = ~np.isclose(
                wide[1], wide[0], tolerance.relative, tolerance.absolute + tolerance.relative * largest, equal_nan=True
            )
            gaps = np.nan_to_num(np.abs(wide[0] - wide[1]), nan=np.inf)
    if not wrong.any():
        return None
    worst = np.unravel_index(np.argmax(np.where(wrong, gaps, -1)), a.shape)
    values = f"{a[worst]!s} against {b[worst]!s}"
    return f"{wrong.sum():,} of {a.size:,} elements, the worst at {format_shape(worst)}: {values}" if a.ndim else values


def named_results(session: Session, names: Sequence[str], feeds: Mapping[str, Array], mode: Mode) -> dict[str, Any]:
    graph = session.graph
    known = {name: value for name, value in feeds.items() if graph.find(name)}
    return session.run(names, known, mode)


def telling_inputs(
    session: Session, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], dims: Mapping[str, int], mode: Mode
) -> dict[Ref, Array]:
    """Made-up inputs. They are widened if the results ignore the usual floats, on which any comparison would pass."""
    usual = generate_inputs(session.graph, fetches, feeds, dims, mode, session.seed)
    floats = [ref for ref, value in usual.items() if is_float(value.dtype) and value.size and ref not in feeds]
    if not floats:
        return usual

    def results(inputs: Mapping[Ref, Array]) -> list[Any]:
        return session.fork().evaluate(fetches, inputs, mode)

    with contextlib.suppress(TflError):  # The caller meets any fault of the usual inputs itself.
        first, exactly = results(usual), Tolerance(0, 0)
        halved = usual | {ref: np.asarray(usual[ref] / 2, usual[ref].dtype) for ref in floats}
        # A choice among classes often stays the same by chance, so only floats can tell.
        has_floats = any(isinstance(result, np.ndarray) and is_float(result.dtype) for result in first)
        is_ignored = has_floats and not describe_difference(first, results(halved), exactly)
        if is_ignored and describe_difference(first, results(wide := widened(usual, feeds)), exactly):
            return wide
    return usual


def _is_given(graph: Graph, node: Node) -> bool:
    """PyTorch's name for a result, such as `/fc/Gemm_output_0`, only looks like an automatic one."""
    return node.name in graph.top_level and bool(re.search(r"_output_\d+$", node.name))


def _shared_names(a: Graph, b: Graph, outputs: Sequence[str], feeds: Mapping[str, Array]) -> list[str]:
    """The nodes that both graphs run, in the first one's order. Automatic names count only within one graph."""
    running = [
        needed_by(
            [graph.require(name, "--fetch") for name in outputs], {ref for name in feeds if (ref := graph.find(name))}
        )
        for graph in (a, b)
    ]
    theirs = {node.name for node in running[1] if node.body is None}
    return [
        node.name
        for node in running[0]
        if node.name in theirs and node.body is None and (a is b or _is_given(a, node) or not is_automatic(node.name))
        if a.names.get(node.name) == Ref(node) and not (node.is_variable and node.name in outputs)
    ]


def _parts(name: str, a: Graph, b: Graph) -> list[str]:
    """An exported model has a node's several results only as NAME:0, NAME:1 and so on."""
    results = a.require(name, "--fetch").checked
    if isinstance(results, list) and not b.find(name) and b.find(f"{name}:0"):
        return [f"{name}:{i}" for i in range(len(results))]
    return [name]


def _counterparts(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """Names that only one graph has stand for one another in their order, if there are equally many."""
    gone, come = ([name for name in a if name not in b] for a, b in ((ours, theirs), (theirs, ours)))
    return {name: name for name in ours} | (dict(zip(gone, come, strict=True)) if len(gone) == len(come) else {})


def output_difference(
    sessions: Sequence[Session], outputs: Sequence[str], feeds: Mapping[str, Array], mode: Mode, tolerance: Tolerance
) -> Difference | None:
    """Judges the outputs alone, whatever their types, as suits two exports of one model."""
    a, b = (session.graph for session in sessions)
    outputs = [part for name in outputs for part in _parts(name, a, b)]
    names = _counterparts(outputs, outputs if all(map(b.find, outputs)) else b.outputs)
    for name in (name for name in outputs if b.find(names[name]) is None):
        return Difference(name, a.require(name, "--fetch").node, f"{b.document.source.path} has no such node")
    wanted = b.placeholders([b.require(name, "--fetch") for name in names.values()])
    inputs = _counterparts(
        list(feeds), list(feeds) if all(n.name in feeds for n in wanted) else [n.name for n in wanted]
    )
    ours = named_results(sessions[0], outputs, feeds, mode)
    theirs = named_results(sessions[1], list(names.values()), {inputs[name]: x for name, x in feeds.items()}, mode)
    tolerance = tolerance._replace(across_types=True, floats_only=False)
    found = ((name, describe_difference(ours[name], theirs[names[name]], tolerance)) for name in outputs)
    return next((Difference(name, a.require(name, "--fetch").node, text) for name, text in found if text), None)


def first_difference(
    sessions: Sequence[Session],
    outputs: Sequence[str],
    feeds: Mapping[str, Array],
    mode: Mode,
    tolerance: Tolerance,
    only_if_outputs_differ: bool = False,
) -> Difference | None:
    """Runs one step in each session."""
    a, b = (session.graph for session in sessions)
    outputs = [part for name in outputs for part in _parts(name, a, b)]
    for name in outputs:
        if b.find(name) is None:
            return Difference(name, a.require(name, "--fetch").node, f"{b.document.source.path} has no such node")

    def compare(pair: Sequence[Session], names: Sequence[str]) -> Difference | None:
        results = [named_results(session, names, feeds, mode) for session in pair]
        found = ((name, describe_difference(results[0][name], results[1][name], tolerance)) for name in names)
        return next((Difference(name, a.require(name, "--fetch").node, text) for name, text in found if text), None)

    # Fetching every node keeps a device from fusing them, so the outputs are also computed alone, as a real run would.
    rewound = [session.fork() for session in sessions]
    in_outputs = compare(sessions, outputs)
    if only_if_outputs_differ and in_outputs is None:
        return None
    return compare(rewound, _shared_names(a, b, outputs, feeds)) or in_outputs
