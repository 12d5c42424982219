"""Gives a graph's variables their saved values, if the two belong together."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from tfl.engine.graph.nodes import Graph, Ref, error_at
from tfl.engine.ops.calculus import matches
from tfl.engine.program.dims import format_shape, shapes_differ
from tfl.engine.program.dtypes import FLOAT32, Array
from tfl.engine.runtime.device import Stored
from tfl.engine.runtime.feeds import convert, declared_dtype, declared_shape
from tfl.engine.runtime.state.narrow_weights import Narrow
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.data.tensors.floats import is_float, is_half
from tfl.graphio.data.tensors.stored import StoredTensor
from tfl.graphio.diagnostics import Diagnostic, TflError, counted, did_you_mean, listed

_MOST_ERRORS = 10
_MOST_PATTERNS = 64
# What PyTorch models save beside their weights, though it follows from their settings or only counts steps.
_BUFFERS = ("inv_freq", "masked_bias", "num_batches_tracked", "position_ids", "token_type_ids")


class _Renamed(Mapping[str, Array]):
    def __init__(self, tensors: Mapping[str, Array], stored_names: Mapping[str, str]) -> None:
        self.tensors, self.stored_names = tensors, stored_names

    def __getitem__(self, name: str) -> Array:
        return self.tensors[self.stored_names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.stored_names

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored_names)

    def __len__(self) -> int:
        return len(self.stored_names)


def restored_variables(
    graph: Graph, checkpoint: Checkpoint, path: Path, skip: Sequence[str] = (), may_ignore: bool = False
) -> dict[str, Stored]:
    """The graph's variables, and the state of its `minimize` nodes, as the checkpoint holds them."""
    if (weights := graph.document.weights) and not checkpoint.state:
        names = weights.stored_names(checkpoint.tensors, graph.variables)
        narrow = {name: checkpoint.narrow[key] for name, key in names.items() if key in checkpoint.narrow}
        checkpoint = Checkpoint(_Renamed(checkpoint.tensors, names), narrow=narrow)
    tensors, errors = checkpoint.tensors, list[Diagnostic]()
    for pattern in skip:
        if not any(matches(name, pattern) for name in (*graph.variables, *tensors)):
            help = did_you_mean(pattern, [*graph.variables, *tensors])
            raise TflError(f"--restore-skip {pattern} matches no variable", help=help, code="unknown-name")

    def is_skipped(name: str) -> bool:
        return any(matches(name, pattern) for pattern in skip)

    values, unset = {}, {*checkpoint.state.get("unset", ()), *(weights.optional if weights else ())}
    for name, node in graph.variables.items():
        is_optional = name in unset or "local_variables" in node.collections
        if not is_skipped(name) and (name in tensors or not is_optional):
            try:
                values[name] = _saved_value(graph, name, checkpoint, path, suggests=len(errors) < _MOST_ERRORS)
            except TflError as error:
                if error.first.code == "file":  # A missing shard is no fault of this variable.
                    raise
                help = f"to start it afresh, pass --restore-skip {name}"
                errors.append(error_at(node, str(error), help, "restore").first)
    if errors:
        more = [Diagnostic(f"{len(errors) - _MOST_ERRORS} more variables do not match", code="restore")]
        raise TflError.of(errors[:_MOST_ERRORS] + (more if len(errors) > _MOST_ERRORS else []))
    if not may_ignore:
        _refuse_ignored(graph, checkpoint, path, values, is_skipped)
    optimizers = tuple(f"{node.name}/" for node in graph.nodes if node.op.name == "minimize")
    return values | (
        {} if skip else {name: tensors[name] for name in tensors if name.startswith(optimizers) and name not in values}
    )


def _saved_value(graph: Graph, name: str, checkpoint: Checkpoint, path: Path, suggests: bool) -> Stored:
    ref, tensors = Ref(graph.variables[name]), checkpoint.tensors
    if name not in tensors:
        similar = did_you_mean(name, tensors.keys() - graph.variables.keys()) if suggests else None
        raise TflError(f"{path} has no variable called {name}" + (f" ({similar})" if similar else ""))
    shape, dtype = declared_shape(ref), declared_dtype(ref)
    saved = checkpoint.narrow[name] if dtype == FLOAT32 and name in checkpoint.narrow else tensors[name]
    if shape is not None and shapes_differ(shape, saved.shape):
        raise TflError(f"{name} is {format_shape(shape)} in the graph and {format_shape(saved.shape)} in {path}")
    if isinstance(saved, StoredTensor):
        return Narrow(saved)
    if dtype == FLOAT32 and is_half(saved.dtype) and saved.ndim > 1:
        return Narrow(StoredTensor.of_halves(saved))
    return saved if dtype is None else convert(saved, dtype, f"{name} in {path}")


def _refuse_ignored(
    graph: Graph, checkpoint: Checkpoint, path: Path, restored: Mapping[str, Stored], is_skipped: Callable[[str], bool]
) -> None:
    """All of a run's variables must be used. A published model, or one that gets a new head, may lose whole parts."""
    names = set(checkpoint.tensors)
    unused = sorted(name for name in names - graph.variables.keys() if not is_skipped(name))
    if checkpoint.state:
        unused = [name for name in unused if not is_optimizer_state(name, names)]
    if restored and (not checkpoint.state or any(map(is_skipped, graph.variables))):
        belongs = _belongs_to(restored)
        # Weights of one byte each are quantized, and their scales may have any name.
        floats = (name for name, value in restored.items() if is_float(value.dtype) and not isinstance(value, Narrow))
        is_quantized = bool(unused) and any(checkpoint.tensors[name].dtype.itemsize == 1 for name in floats)
        unused = [name for name in unused if (is_quantized or belongs(name)) and not _is_buffer(name, checkpoint)]
    elif any(map(is_skipped, graph.variables)):
        return
    if unused:
        message = f"{path} holds {counted(len(unused), 'tensor')} that the graph would ignore: {listed(unused, most=4)}"
        flags = " ".join(f"--restore-skip '{pattern}'" for pattern in _patterns(unused, restored))
        raise TflError(message, help=f"use the graph and settings that they belong to, or pass {flags}", code="restore")


def is_optimizer_state(name: str, names: Collection[str]) -> bool:
    """It is called NODE/SLOT/VARIABLE or NODE/iterations, and the best variables are train/best/VARIABLE."""
    slashes = [found.start() for found in re.finditer("/", name)]
    return name.startswith("train/") or any(f"{name[:slash]}/iterations" in names for slash in slashes)


def _scopes(name: str) -> list[str]:
    return [name[: mark.start()] for mark in re.finditer(r"[./]", name)]


def _belongs_to(restored: Collection[str]) -> Callable[[str], bool]:
    """Tells a further layer, or a further tensor of a restored layer such as a bias or a scale, from another part."""
    numbered = {re.sub(r"\d+", "#", name) for name in restored}
    layers = {scope for name in restored for scope in _scopes(name) if scope[-1:].isdecimal()}
    owners = {scope for name in restored for scope in _scopes(name)[-1:]}

    def belongs(name: str) -> bool:
        prefixes = (name[: mark.start()] for mark in re.finditer(r"[./_]", name))
        return (
            re.sub(r"\d+", "#", name) in numbered
            or not layers.isdisjoint(_scopes(name))
            or not owners.isdisjoint(_scopes(name)[-1:])
            or any(prefix in restored for prefix in prefixes)
        )

    return belongs


def _is_buffer(name: str, checkpoint: Checkpoint) -> bool:
    """GPT-2 and its kin also save each layer's causal mask, as a bias with four axes."""
    with contextlib.suppress(TflError):
        last = re.split(r"[./]", name)[-1]
        return last in _BUFFERS or (last in ("bias", "causal_mask") and checkpoint.tensors[name].ndim == 4)
    return False


def _patterns(unused: Sequence[str], restored: Collection[str]) -> list[str]:
    """Few patterns that match the `unused` tensors, and no `restored` variable, since that would start afresh."""
    patterns: list[str] = []
    while unused and len(patterns) < _MOST_PATTERNS:
        first = unused[0]
        wider = [*reversed(_scopes(first)), "*" + re.split(r"[./]", first)[-1]]
        safe = [pattern for pattern in wider if not any(matches(name, pattern) for name in restored)]
        patterns.append(max([first, *safe], key=lambda pattern: sum(matches(name, pattern) for name in unused)))
        unused = [name for name in unused if not matches(name, patterns[-1])]
    return patterns
