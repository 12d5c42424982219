"""How large a graph will become, found before it is built, so that one past the limit is refused at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from tfl.engine.graph.callees import Callee, lookup
from tfl.engine.graph.nodes import Value
from tfl.graphio.diagnostics import Location, TflError
from tfl.graphio.limits import MAX_NESTING, MAX_NODES
from tfl.graphio.syntax.expressions import Call, Expression, ListOf, Literal, Name

_MOST_ALIKE = 10  # The more calls of one block there are, the less one of them says about the others.


def least_size(callee: Callee, known: dict[int, int], depth: int = 0) -> int:
    """How many nodes a call makes at the least. `known` keeps the answers."""
    key = id(callee.block)
    if key not in known:
        known[key] = size = 0
        expressions = [definition.expression for definition in callee.block.definitions]
        for call in _certain_calls(expressions if depth < MAX_NESTING else ()):
            match call:
                case Call("repeat", [Name(function), Literal(int() as times), *_]):
                    target = lookup(function, callee.document)
                case _:
                    target, times = None if call.operator else lookup(call.function, callee.document), 1
            size += times * least_size(target, known, depth + 1) if isinstance(target, Callee) else 1
        known[key] = max(size, 1)
    return known[key]


def alike_calls(expressions: Iterable[Expression | None]) -> dict[str, int]:
    """The functions that are sure to be called several times, and how often."""
    counts = Counter(call.function for call in _certain_calls(expressions) if not call.operator)
    return {function: min(count, _MOST_ALIKE) for function, count in counts.items() if count > 1}


def _certain_calls(expressions: Iterable[Expression | None]) -> Iterator[Call]:
    pending = list(expressions)
    while pending:
        match pending.pop():
            case Call() as call:
                pending += [*call.args, *call.keywords.values()]
                yield call
            case ListOf(items):
                pending += items


def checked_list(items: list[Value], location: Location) -> list[Value]:
    """Lists can hold one another many times over, as aliases can. A repeat counts once for each list around it."""
    level, depth, count = items, 1, 0
    while inner := [item for item in level if isinstance(item, list)]:
        depth += 1
        count += depth * (sum(map(len, inner)) - sum({id(nested): len(nested) for nested in inner}.values()))
        if depth > MAX_NESTING:
            raise TflError(f"lists are nested deeper than the limit of {MAX_NESTING}", location, code="limit")
        if count > MAX_NODES:
            message = f"these nested lists expand to more than the limit of {MAX_NODES:,} nodes"
            raise TflError(message, location, "repeat a tensor with tile or broadcast_to", "limit")
        level = [item for nested in inner for item in nested]
    return items
