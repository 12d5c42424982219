"""`validate --causal` and `--independent`: finds where one position along a dimension reaches another.

A mask is only numbers, so the graph is run. Some positions of the inputs are changed, and the others must not notice.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Graph, Node, Ref, error_at, in_order, needed_by, refs_in
from tfl.engine.program.dims import dimension_name, value_at
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value
from tfl.engine.runtime.device import to_host
from tfl.engine.runtime.feeds import bind_dimensions, declared_shape
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.tools.synthetic_inputs import dimension_sizes, generate_inputs, widened
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import Diagnostic, TflError, suggest

_LENGTH = 7  # Few other axes are this long, which helps where only sizes tell which axis is which.
_OTHER_BATCH = 2  # Of a leading dimension that is not under test.
_MOST_CUTS = 8  # Each is a run of the graph.
_NOISE = 1e-6  # A smaller change, as a share of a tensor's largest value, may be a library's rounding.

_Values = dict[Ref, Array]


class _Axis(NamedTuple):
    """The dimension under test."""

    name: str | None  # None if its size is fixed.
    length: int
    sources: dict[Ref, list[int]]  # The tensors that are changed, with their axes along it.


def _find_axis(graph: Graph, word: str, running: Sequence[Node], sizes: Mapping[str, int]) -> _Axis:
    """`word` is a dimension, `TENSOR:AXIS`, or the node that gives a fixed size."""
    shapes = {Ref(node): declared_shape(Ref(node)) or () for node in running if node.body is None}
    tensor, _, number = word.rpartition(":")
    if word in graph.dimensions:
        inputs = {ref: shape for ref, shape in shapes.items() if ref.node.op.name == "placeholder"}
        axes = {
            ref: [i for i, size in enumerate(shape) if dimension_name(size) == word] for ref, shape in inputs.items()
        }
        return _Axis(word, sizes[word], {ref: found for ref, found in axes.items() if found})
    if (ref := graph.find(tensor)) in shapes and ref and number.isdecimal() and int(number) < len(shapes[ref]):
        size = shapes[ref][int(number)]
        name = getattr(size, "name", None)
        return _Axis(name, sizes.get(name, _LENGTH) if name else size, {ref: [int(number)]})
    count = graph.find(word)
    value = constant_value(count.checked) if count and isinstance(count.checked, Tensor) else None
    if count and value is not None and value.shape == () and value.dtype.kind == "i":
        fed = {ref.node for ref in shapes if ref.node.op.name == "placeholder"}
        cut = {ref: shape for ref, shape in shapes.items() if count in ref.node.inputs and fed & {*needed_by([ref])}}
        if sources := {ref: [shape.index(int(value))] for ref, shape in cut.items() if int(value) in shape}:
            return _Axis(None, int(value), sources)
    help = f"{suggest(word, graph.dimensions)}; or name a tensor's axis, as TENSOR:1"
    raise TflError(f"there is no dimension called {word}", help=help, code="unknown-name")


class _Trial:
    """One run on the usual inputs, against which runs on changed ones are judged."""

    def __init__(
        self, session: Session, roots: Sequence[Ref], word: str, feeds: _Values, dims: Mapping[str, int], training: bool
    ) -> None:
        self.session, graph = session, session.graph
        usual = {
            name: _OTHER_BATCH if size > _LENGTH + 1 else size for name, size in dimension_sizes(graph, {}).items()
        }
        given = bind_dimensions({ref: value.shape for ref, value in feeds.items()}, dims)
        self.sizes = usual | {word: _LENGTH} | given
        self.axis = _find_axis(graph, word, needed_by(roots), given | {word: self.sizes[word]})
        self.sizes = {name: size for name, size in self.sizes.items() if name in graph.dimensions}
        self.sizes |= {self.axis.name: self.axis.length} if self.axis.name else {}
        self.mode = Mode(training, sizes=tuple(self.sizes.items()))
        self.reached = self._reached(roots)
        self.ends = list(self._ends(roots))
        if not self.ends or self.axis.length < 2:
            raise TflError(
                f"nothing that is computed has two positions along {word}",
                help="choose nodes with --fetch, and a size with --dim",
                code="shape",
            )
        before = set(needed_by(self.ends, self.axis.sources)) | {ref.node for ref in self.axis.sources}
        self.refs = [ref for ref in self.reached if ref.node in before]
        sources = list(self.axis.sources)
        first, second = (
            generate_inputs(graph, [*self.refs, *sources], fed, self.sizes, self.mode, session.seed + i)
            for i, fed in enumerate((feeds, {ref: x for ref, x in feeds.items() if ref not in sources}))
        )
        self.feeds, self.others = first | self._run(sources, first), self._run(sources, second)
        self._run(self.ends, self.feeds)
        self._wake_variables()
        self.usual = self._run(self.refs, self.feeds)
        for ref in (ref for ref in self.ends if is_float(self.usual[ref].dtype) and np.isnan(self.usual[ref]).any()):
            raise error_at(
                ref.node,
                f"{ref.name} is NaN on these inputs, which would hide a change",
                "give inputs that suit the graph with --feed",
                "not-finite",
            )

    def widen(self, given: _Values) -> None:
        self.feeds, self.others = widened(self.feeds, given), widened(self.others, given)
        self.usual = self._run(self.refs, self.feeds)

    def reacts(self) -> bool:
        changed = self.changes(slice(None))
        return any(changed[ref].any() for ref in self.ends)

    def _reached(self, roots: Sequence[Ref]) -> list[Ref]:
        """The tensors that depend on the sources, in order."""
        nodes = {ref.node: None for ref in self.axis.sources}
        for node in needed_by(roots, self.axis.sources):
            nodes |= {node: None} if any(ref.node in nodes for ref in node.needs()) else {}
        self.nodes = nodes
        listed = [node for node in nodes if node.body is None and node.op.name != "list" and node.result is not None]
        return [ref for node in listed for ref in _results(node)]

    def operands(self, ref: Ref) -> list[Ref]:
        """Those that depend on the sources. A loop's are all that its body uses from outside."""

        def inner(node: Node) -> list[Node]:
            is_open = node is ref.node or node.body is not None or node.op.name == "list"
            return [other.node for other in node.needs()] if is_open else []

        around = [] if ref in self.axis.sources else [node for node in in_order([ref.node], inner) if inner(node)]
        used = (other for node in around for other in node.needs() if other.node in self.nodes)
        return [other for other in dict.fromkeys(used) if other.node not in around and other.node.body is None]

    def _ends(self, roots: Sequence[Ref]) -> Iterator[Ref]:
        """The outputs. One without the dimension, such as a loss, stands for the last tensors that have it."""
        lists = [
            root.node.args["items"] if root.node.op.name == "list" else _results(root.node, root.item) for root in roots
        ]
        pending = [ref for ref in refs_in(lists) if ref.node in self.nodes]
        seen = set(pending)
        for ref in pending:
            if ref.checked is not None and (declared_shape(ref) is None or self._declared_axes(ref)):
                yield ref
            else:
                pending += (new := [other for other in self.operands(ref) if other not in seen])
                seen.update(new)

    def _declared_axes(self, ref: Ref) -> list[int]:
        """Those that grow with the dimension, one for one."""
        name, length, shape = self.axis.name, self.axis.length, declared_shape(ref) or ()
        if name is None:
            return [i for i, size in enumerate(shape) if size == length]
        pairs = [[value_at(size, self.sizes | {name: length + more}) for more in (0, 2)] for size in shape]
        return [i for i, (size, larger) in enumerate(pairs) if larger - size == 2]

    def axes(self, ref: Ref) -> list[int]:
        if ref in self.axis.sources or declared_shape(ref) is not None:
            return self.axis.sources.get(ref) or self._declared_axes(ref)
        return [i for i, size in enumerate(self.usual[ref].shape) if size == self.axis.length]

    def is_reduced(self, ref: Ref) -> bool:
        """Whether its size no longer depends on the dimension."""
        shape, name = declared_shape(ref), self.axis.name
        if shape is None or name is None:
            return self.usual[ref].size % self.axis.length != 0
        return all(value_at(x, self.sizes) == value_at(x, self.sizes | {name: 3 * self.axis.length}) for x in shape)

    def _run(self, refs: Sequence[Ref], feeds: _Values) -> _Values:
        results = self.session.evaluate(refs, feeds, self.mode, commit=False)
        return {
            ref: np.asarray(np.zeros(0) if isinstance(x, list) else x) for ref, x in zip(refs, results, strict=True)
        }

    def _wake_variables(self) -> None:
        """A weight that starts at 0 would hide what lies behind it until it is trained."""
        generator = np.random.default_rng(self.session.seed)
        for name, stored in self.session.state.variables.items():
            if is_float((value := to_host(stored)).dtype) and not value.any():
                self.session.state.variables[name] = np.asarray(generator.uniform(0.05, 0.2, value.shape)).astype(
                    value.dtype
                )

    def changes(self, positions: slice) -> _Values:
        """Which elements of each tensor notice other inputs at `positions`."""
        feeds = dict(self.feeds)
        for ref, axes in self.axis.sources.items():
            feeds[ref] = feeds[ref].copy()
            for key in ((*[slice(None)] * axis, positions) for axis in axes):
                feeds[ref][key] = self.others[ref][key]
        return {ref: _changed(self.usual[ref], value) for ref, value in self._run(self.refs, feeds).items()}


def _results(node: Node, item: int | None = None) -> list[Ref]:
    is_several = item is None and isinstance(node.result, list)
    return [Ref(node, i) for i in range(len(node.result))] if is_several else [Ref(node, item)]


def _changed(usual: Array, other: Array) -> Array:
    if usual.shape != other.shape:
        return np.ones(usual.shape, bool)
    if not is_float(usual.dtype):
        return np.asarray(usual != other)
    usual, other = usual.astype(np.float64), other.astype(np.float64)
    typical = np.abs(usual[np.abs(usual) < 1e4]).max(initial=0)  # Larger ones are masks.
    return np.asarray(~np.isclose(other, usual, _NOISE, _NOISE * typical, equal_nan=True))


def _first_changed(changed: Array, axes: Sequence[int]) -> int | None:
    """The earliest position with a change. An element that has several counts as at its latest."""
    others = tuple(axis for axis in range(changed.ndim) if axis not in axes)
    places = np.argwhere(changed.any(others))
    return int(places.max(1).min()) if len(places) else None


def _early_changes(trial: _Trial, changed: _Values, cut: int) -> tuple[set[Ref], list[Ref]]:
    """The tensors that change before they may, and those on which that would be a fault.

    A slice or a padding moves the positions of its result. Where two such meet, as logits and shifted labels do in a
    loss, the earlier would hide a fault of the later, so the later is judged there.
    """
    allowed: dict[Ref, tuple[int, int]] = {}  # Each tensor's length, and the first position that may change.
    early, judged = set(), list(trial.ends)
    for ref in trial.refs:
        if not (axes := trial.axes(ref)):
            continue
        length, first = max(changed[ref].shape[axis] for axis in axes), _first_changed(changed[ref], axes)
        before = {other: allowed[other] for other in trial.operands(ref) if other in allowed}
        alike = {other: start for other, (size, start) in before.items() if size == length}
        if length == trial.axis.length:
            start = cut
        elif alike:
            start = min(alike.values())
            judged += [other for other in alike if alike[other] > start]
        else:
            moved = sorted((cut, cut + length - trial.axis.length))  # Aligned at its start, or at its end.
            start = moved[1] if first is None else min(max(first, moved[0]), moved[1])
        allowed[ref] = (length, start)
        early |= {ref} if first is not None and first < start else set()
    return early, judged


def _culprit(trial: _Trial, end: Ref, suspects: set[Ref], changed: _Values) -> Ref:
    """The first suspect from which a change leads to `end`, by way of no tensor that is plainly sound."""
    pending, seen = [end], {end}
    for ref in pending:
        for other in trial.operands(ref):
            if (
                other not in seen
                and other in changed
                and (other in suspects or (not trial.axes(other) and changed[other].any()))
            ):
                pending.append(other)
                seen.add(other)
    return next(ref for ref in trial.refs if ref in seen and ref in suspects)


def find_leak(
    session: Session,
    roots: Sequence[Ref],
    word: str,
    is_causal: bool,
    feeds: _Values,
    dims: Mapping[str, int],
    training: bool,
) -> Diagnostic | None:
    trial = _Trial(session, roots, word, feeds, dims, training)
    if not trial.reacts():
        trial.widen(feeds)
    length, reacts = trial.axis.length, False
    for cut in sorted({round(cut) for cut in np.linspace(1, length - 1, _MOST_CUTS if is_causal else 3)}):
        later = trial.changes(slice(cut, None))
        faulty, judged = _early_changes(trial, later, cut)
        suspects = faulty | {
            ref for ref in trial.refs if not trial.axes(ref) and trial.is_reduced(ref) and later[ref].any()
        }
        changed, reacts = later, reacts or any(later[ref].any() for ref in trial.ends)
        if not is_causal:
            earlier = trial.changes(slice(cut))
            mixed = {ref for ref in trial.refs if (later[ref] & earlier[ref]).any()}
            moved = {
                ref
                for ref in trial.refs
                if len(axes := trial.axes(ref)) == 1 and earlier[ref].shape[axes[0]] == length
                if earlier[ref].take(range(cut, length), axes[0]).any()
            }
            suspects = faulty = faulty | mixed | moved
            changed = {ref: later[ref] | earlier[ref] for ref in trial.refs}
        if end := next((ref for ref in judged if ref in faulty), None):
            return _finding(_culprit(trial, end, suspects, changed).node, end, word, is_causal, cut)
    if not reacts:
        message = f"the results do not change with the inputs along {word}, so nothing can be told"
        raise TflError(
            message, help="give inputs that suit the graph with --feed, or weights with --restore", code="feed"
        )
    return None


def _finding(node: Node, end: Ref, word: str, is_causal: bool, cut: int) -> Diagnostic:
    what = "a later position reaches an earlier one" if is_causal else "one example reaches another"
    help = "mask the later positions here, or before it" if is_causal else f"keep this op from working across {word}"
    name = node.owner.removesuffix(".return")
    finding = error_at(
        node,
        f"{what} along {word} through {name} ({node.op.name})",
        help,
        "not-causal" if is_causal else "not-independent",
    ).first
    seen = (
        f"before position {cut} changes with the inputs from {cut} on"
        if is_causal
        else "changes with the other examples"
    )
    finding.notes += (f"{end.node.owner.removesuffix('.return')} {seen}",)
    return finding
