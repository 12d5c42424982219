"""`tfl diff`: lines up two graphs by their structure, and says what differs. Names play no part in that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from tfl.engine.graph.nodes import Graph
from tfl.engine.tools.outlines import Outline, Part
from tfl.graphio.data.tensors.floats import is_float, without_bfloat16
from tfl.graphio.diagnostics import counted, listed

_LONGEST_TEXT = 80
# What two parts must share to be taken for one another. Those that one key leaves over are lined up by the next.
_KEYS: tuple[Callable[[Part], Hashable], ...] = (
    lambda part: part.history,
    lambda part: (part.op, part.settings, part.content),
    lambda part: (part.op, part.settings),
    lambda part: part.op,
)


class Change(NamedTuple):
    kind: str  # op, added, removed, setting, shape, weight, input, output or training
    node: str  # Its name in the second graph, unless it is only in the first.
    before: str | None
    after: str | None
    detail: str = ""


class Differences(NamedTuple):
    changes: list[Change]
    renamed: dict[str, str]  # The inputs and outputs, on whose names callers depend.


_Gap = tuple[Sequence[Part], Sequence[Part]]


def _line_up(old: Sequence[Part], new: Sequence[Part], level: int, pairs: dict[Part, Part]) -> Iterator[_Gap]:
    """Adds to `pairs`, and gives the stretches that are left."""
    if not old or not new or level == len(_KEYS):
        yield old, new
        return
    a, b = (list(map(_KEYS[level], parts)) for parts in (old, new))
    # Most changes are few, and the matcher is slow on long stretches that repeat themselves.
    start = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    tails = zip(reversed(a[start:]), reversed(b[start:]), strict=False)
    end = next((i for i, (x, y) in enumerate(tails) if x != y), min(len(a), len(b)) - start)
    pairs.update(zip(new[:start], old[:start], strict=True))
    pairs.update(zip(new[len(new) - end :], old[len(old) - end :], strict=True))
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    matcher = SequenceMatcher(None, a[start : len(a) - end], b[start : len(b) - end], autojunk=False)
    for tag, i, j, k, m in matcher.get_opcodes():
        if tag == "equal":
            pairs.update(zip(new[k:m], old[i:j], strict=True))
        else:
            yield from _line_up(old[i:j], new[k:m], level + 1, pairs)


def _paired(old: Outline, new: Outline) -> tuple[dict[Part, Part], list[_Gap]]:
    """Each part of the new graph with its old self, and the others. One that has only moved is the same."""
    pairs: dict[Part, Part] = {}
    gaps = list(_line_up(old.parts, new.parts, 0, pairs))
    left: dict[str, list[Part]] = defaultdict(list)
    for part in (part for gone, _ in gaps for part in gone):
        left[part.history].append(part)
    pairs |= {part: left[part.history].pop(0) for _, come in gaps for part in come if left[part.history]}
    kept = set(pairs.values())
    return pairs, [([x for x in gone if x not in kept], [x for x in come if x not in pairs]) for gone, come in gaps]


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


def _by_name(parts: Sequence[Part]) -> dict[str, str]:
    """What each named node consists of. A constant is named only if nothing else is."""
    ops: dict[str, list[str]] = defaultdict(list)
    for part in [part for part in parts if part.op != "constant"] or parts:
        ops[part.name].append(part.op if part.inputs else f"{part.op} {part.type_text}")
    return {name: _short(", ".join(listed)) for name, listed in ops.items()}


def _unpaired(gone: Sequence[Part], come: Sequence[Part]) -> Iterator[Change]:
    old, new = _by_name(gone), _by_name(come)
    if len(old) == len(new):
        yield from (Change("op", name, before, new[name]) for name, before in zip(new, old.values(), strict=True))
    else:
        yield from (Change("removed", name, ops, None) for name, ops in old.items())
        yield from (Change("added", name, None, ops) for name, ops in new.items())


def _weight_change(old: Part, new: Part, name: str) -> Change:
    assert old.value is not None and new.value is not None
    a, b = old.value, new.value
    if a.size <= 4:
        return Change(
            "weight",
            name,
            _short(str(without_bfloat16(a).astype(str).tolist()).replace("'", "")),
            _short(str(without_bfloat16(b).astype(str).tolist()).replace("'", "")),
        )
    differs = (a != b) & ((a == a) | (b == b))
    detail = f"{differs.sum():,} of {counted(a.size, 'value')}"
    if differs.any() and (is_float(a.dtype) or a.dtype.kind in "iu"):
        with np.errstate(all="ignore"):
            detail += f", by at most {np.abs(a[differs].astype(np.float64) - b[differs].astype(np.float64)).max():.3g}"
    return Change("weight", name, None, None, detail)


def _setting_change(old: Part, new: Part) -> Change:
    return Change("setting", new.name, _short(f"{old.op}({old.settings})"), _short(f"{new.op}({new.settings})"))


def _pair_changes(old: Part, new: Part, pairs: dict[Part, Part], kept: set[Part]) -> Iterator[Change]:
    if old.settings != new.settings:
        yield _setting_change(old, new)
    # Only where a change of shape begins, since all that follows from it would hide the others.
    has_same_inputs = [x.type for x, _ in old.inputs] == [x.type for x, _ in new.inputs]
    if old.type != new.type and has_same_inputs:
        yield Change("shape", new.name, old.type_text, new.type_text)
    elif old.content != new.content and old.value is not None and new.value is not None:
        yield _weight_change(old, new, new.name)
    for (before, i), (after, j) in zip(old.inputs, new.inputs, strict=False) if old.settings == new.settings else ():
        is_same = pairs.get(after) is before or (before.history == after.history and after.op != "placeholder")
        if (i != j) if is_same else (after in pairs and before in kept):
            yield Change("input", new.name, _result_name(before, i), _result_name(after, j))


def _result_name(part: Part, item: int | None) -> str:
    return part.name if item is None else f"{part.name}:{item}"


def _output_changes(old: Outline, new: Outline, pairs: dict[Part, Part], renamed: dict[str, str]) -> Iterator[Change]:
    gone, come = ([name for name in a.outputs if name not in b.outputs] for a, b in ((old, new), (new, old)))
    renamed.update(zip(gone, come, strict=False))
    yield from (Change("output", name, "an output", None) for name in gone[len(come) :])
    yield from (Change("output", name, None, "an output") for name in come[len(gone) :])
    kept = set(pairs.values())
    for name, sources in old.outputs.items():
        for (before, _), (after, _) in zip(sources, new.outputs.get(now := renamed.get(name, name), ()), strict=False):
            if before.type != after.type:
                yield Change("shape", now, before.type_text, after.type_text)
            elif after in pairs and before in kept and before.history != after.history and pairs[after] is not before:
                yield Change("output", now, before.name, after.name)


def _training(graph: Graph) -> str | None:
    if not (train := graph.document.train):
        return None
    phases = [
        f"{p.optimizer.name}({', '.join(f'{k}={v}' for k, v in sorted(p.written.items()))})" for p in train.phases
    ]
    counts = {"batch_size": train.batch_size, "epochs": train.epochs, "steps": train.steps}
    return listed([*phases, *(f"{key} {count}" for key, count in counts.items() if count)])


def differences(first: Graph, second: Graph) -> Differences:
    shared = [name for name in first.outputs if name in second.outputs]
    old, new = (Outline(graph, shared if len(shared) > 1 else []) for graph in (first, second))
    pairs, gaps = _paired(old, new)
    kept, place = set(pairs.values()), {part.name: i for i, part in enumerate(new.parts)}
    changes = [change for gap in gaps for change in _unpaired(*gap)]
    changes += [change for part, before in pairs.items() for change in _pair_changes(before, part, pairs, kept)]
    changes.sort(key=lambda change: place.get(change.node, -1))
    renamed = {before.name: x.name for x, before in pairs.items() if x.op == "placeholder" and x.name != before.name}
    changes += _output_changes(old, new, pairs, renamed)
    if _training(first) != _training(second):
        changes.append(Change("training", "train", _training(first), _training(second)))
    return Differences(list(dict.fromkeys(changes)), renamed)
