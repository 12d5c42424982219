"""Puts layers that repeat one after another into a scope of their own, which the page shows folded."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tfl.graphio.reports.drawing.scopes import TIMES, DrawnNode, Scope, scope_tree

REPEATED = f" {TIMES}"  # In such a scope's name, before the count.
_LEAST_NODES = 5  # In one repeat. Fewer are read as quickly as a folded box.
_LONGEST_PERIOD = 120  # Boxes. A transformer's layer with no scopes in it has about so many.


class _Item(NamedTuple):
    """A box of a scope."""

    label: str
    form: tuple[Hashable, ...]  # Equal for two that do the same on weights of the same shapes.
    nodes: list[DrawnNode]


def _runs(items: Sequence[_Item]) -> Iterator[tuple[int, int, int]]:
    """The start, period and count of each stretch that repeats. From the left, the longest wins."""
    numbers: dict[Hashable, int] = {}
    forms, start = [numbers.setdefault(item.form, len(numbers)) for item in items], 0
    if len(items) > 1 and items[-1].form == items[-2].form[:-1]:  # The last layer's last node is the graph's output.
        forms[-1] = forms[-2]
    while start < len(items):
        best = (1, 1)
        for period in range(1, min(_LONGEST_PERIOD, (len(items) - start) // 2) + 1):
            count = 1
            while forms[start + count * period : start + (count + 1) * period] == forms[start : start + period]:
                count += 1
            is_large = count > 1 and sum(len(item.nodes) for item in items[start : start + period]) >= _LEAST_NODES
            best = (period, count) if is_large and period * count > best[0] * best[1] else best
        if best[1] > 1:
            yield start, *best
        start += best[0] * best[1]


def with_repeats_folded(nodes: Sequence[DrawnNode]) -> list[DrawnNode]:
    order = {node.name: i for i, node in enumerate(nodes)}
    added: dict[tuple[str, int], list[str]] = {}  # The scopes to put around a node, by the depth at which they go.

    def fold(scope: Scope) -> _Item:
        items = [
            _Item(node.label, ((node.op, node.kind, node.type, len(node.weights)),), [node]) for node in scope.nodes
        ]
        items += [fold(child) for child in scope.children.values()]
        items.sort(key=lambda item: max(order[node.name] for node in item.nodes))
        for start, period, count in _runs(items):
            run = items[start : start + period * count]
            title = f"{run[0].label} \u2026 {run[-1].label}{REPEATED}{count}"
            for i, item in enumerate(run):
                own = [f"{run[i - i % period].label} \u2026"] if period > 1 else []
                added.update({(node.name, len(scope.path)): [title, *own] for node in item.nodes})
        inside = [node for item in items for node in item.nodes]
        return _Item("".join(scope.path[-1:]), tuple(part for item in items for part in item.form), inside)

    def moved(node: DrawnNode) -> DrawnNode:
        levels = [
            [*added.get((node.name, depth), ()), *node.scope[depth : depth + 1]] for depth in range(len(node.scope) + 1)
        ]
        return node._replace(scope=tuple(name for level in levels for name in level))

    fold(scope_tree(nodes))
    return list(map(moved, nodes))
