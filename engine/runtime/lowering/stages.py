"""A step whose sizes the data decides runs in stages: what passes from each to the next. See `ops/host_queries.py`.

It all travels as further feeds, so a stage is compiled, cached and given open sizes as any other step is.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.graph.nodes import UNKNOWN, Node, Ref, in_order, unfed
from tfl.engine.ops.host_queries import Key, Reply, Solver
from tfl.engine.ops.registry import OPS
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Tensor, ancestors

Facts = tuple[tuple[Key, Hashable], ...]  # Of each answer so far.


class Handover(Node):
    """The placeholder for something that an earlier stage found: a `size` or an `array` of an answer, or a node's
    result that is `held` so that it need not be computed again. A size is fed as an empty array of that length."""

    __slots__ = ("key", "role")

    def __init__(self, role: str, key: Key, index: int) -> None:
        super().__init__(f"<{role} {index} of {key}>", OPS["placeholder"], {})
        self.role, self.key = role, key


@functools.cache
def _handover(role: str, key: Key, index: int) -> Ref:
    return Ref(Handover(role, key, index))


def role_of(ref: Ref) -> str | None:
    return ref.node.role if isinstance(ref.node, Handover) else None


class Interlude(NamedTuple):
    """What the host does after a stage, whose results are a list of tensors for each question, then those to hold."""

    questions: tuple[tuple[Key, Solver], ...]
    held: tuple[tuple[str, int], ...]  # A node's name, and which of its results.

    def next_stage(
        self, results: Sequence[Any], feeds: Mapping[Ref, Array], facts: Facts
    ) -> tuple[dict[Ref, Array], Facts]:
        asked = [key for key, _ in self.questions]

        def is_outdated(key: Key) -> bool:  # A loop's answer replaces its last, and those of the iteration between.
            return any(key[: len(other)] == other for other in asked)

        feeds = {
            ref: value
            for ref, value in feeds.items()
            if not (isinstance(ref.node, Handover) and ref.node.role != "held" and is_outdated(ref.node.key))
        }
        facts = tuple(pair for pair in facts if not is_outdated(pair[0]))
        for (name, index), value in zip(self.held, results[len(asked) :], strict=True):
            feeds[_handover("held", (name,), index)] = np.asarray(value)
        for (key, solve), values in zip(self.questions, results, strict=False):
            answer = solve(*map(np.asarray, values))
            feeds |= {_handover("size", key, i): np.empty((size, 0), bool) for i, size in enumerate(answer.sizes)}
            feeds |= {_handover("array", key, i): array for i, array in enumerate(answer.arrays)}
            facts += ((key, answer.facts),)
        return feeds, facts


def replies_in(feeds: Mapping[Ref, Tensor], facts: Facts) -> dict[Key, Reply]:
    replies = {key: Reply(found) for key, found in facts}
    for ref, tensor in feeds.items():
        if isinstance(ref.node, Handover) and ref.node.role == "size":
            replies[ref.node.key].sizes.append(tensor.shape[0])
        elif isinstance(ref.node, Handover) and ref.node.role == "array":
            replies[ref.node.key].arrays.append(tensor)
    return replies


def _tensors_of(value: object) -> Iterator[tuple[int, Tensor]]:
    for index, item in enumerate(value if isinstance(value, list) else [value]):
        if isinstance(item, Tensor) and item.producer and not item.weak:
            yield index, item


def held_results(values: Mapping[Node, Any], feeds: Collection[Ref]) -> Iterator[tuple[Node, Ref, Tensor]]:
    """The results in this trace that an earlier stage has computed, each with its node and its feed."""
    names = {ref.node.key[0] for ref in feeds if isinstance(ref.node, Handover) and ref.node.role == "held"}
    for node in values if names else ():
        for index, tensor in _tensors_of(values[node]) if node.name in names and node.body is None else ():
            if (ref := _handover("held", (node.name,), index)) in feeds:
                yield node, ref, tensor


def worth_holding(
    values: Mapping[Node, Any], fetches: Sequence[Ref], fed: Collection[Ref], varying: Collection[Tensor]
) -> dict[tuple[str, int], Tensor]:
    """The finished results that the rest of the step needs. What depends on none of `varying` is left out, since a
    device does better with a weight that it can see."""

    def is_finished(node: Node) -> bool:
        return node.body is None and values.get(node, UNKNOWN) is not UNKNOWN

    reached = in_order(unfed(fetches, fed), lambda node: () if is_finished(node) else unfed(node.needs(), fed))
    found = {(node.name, i): x for node in filter(is_finished, reached) for i, x in _tensors_of(values[node])}
    changing = set(varying)
    for instr in ancestors(found.values()):
        if not changing.isdisjoint(instr.inputs):
            changing.update(instr.outputs)
    return {name: tensor for name, tensor in found.items() if tensor in changing}
