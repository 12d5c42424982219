"""Moves a session's variables to and from checkpoints."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from tfl.engine.graph.nodes import Graph, Ref, error_at
from tfl.engine.graph.objective import OPTIMIZER_SCOPE
from tfl.engine.model.model_record import recorded_inputs
from tfl.engine.model.run_record import run_record
from tfl.engine.ops.calculus import matches
from tfl.engine.ops.optimizer_wrappers import AVERAGE_SLOT
from tfl.engine.program.dims import format_shape, shapes_differ
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.feeds import convert, declared_dtype, declared_shape
from tfl.engine.runtime.session import Session
from tfl.graphio.data.checkpoints import Checkpoint, read_checkpoint
from tfl.graphio.diagnostics import Diagnostic, TflError, did_you_mean, warning
from tfl.graphio.syntax.classes import Classes

CHECKPOINTS = "checkpoints"
MODEL = "model.safetensors"
BEST_SCOPE = "train/best/"  # Where a checkpoint keeps the best variables so far.
Warn = Callable[[Diagnostic], None]
_MOST_ERRORS = 10


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:08d}.safetensors"


def list_checkpoints(folder: Path) -> list[Path]:
    """Those in a training folder, or in its folder of checkpoints. The newest comes first."""
    paths = [*(folder / CHECKPOINTS).glob("step-*.safetensors"), *folder.glob("step-*.safetensors")]
    steps = {path: int(match[1]) for path in paths if (match := re.fullmatch(r"step-(\d+)", path.stem))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def newest_sound(folder: Path, warn: Warn) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint that is whole, and the damaged ones that are newer."""
    damaged: list[Path] = []
    for path in list_checkpoints(folder):
        try:
            checkpoint = read_checkpoint(path)
            if "step" not in checkpoint.state:
                raise TflError(f"{path} is damaged: it holds no training state", code="damaged")
            return checkpoint, damaged
        except TflError as error:
            if error.first.code not in ("damaged", "data"):
                raise
            warn(warning(f"passing over a damaged checkpoint: {error}", code="damaged"))
            damaged.append(path)
    return None, damaged


def open_checkpoint(path: Path, warn: Warn) -> Checkpoint:
    """What `--restore` names: a file, a training folder, or a published model's folder."""
    if not path.is_dir():
        return read_checkpoint(_file_or_index(path))
    checkpoint, model = newest_sound(path, warn)[0], _file_or_index(path / MODEL)
    if checkpoint is None and not model.exists():
        raise TflError(
            f"{path} holds no sound checkpoint", help="name a training folder or a .safetensors file", code="file"
        )
    return as_model(checkpoint) if checkpoint else read_checkpoint(model)


def as_model(checkpoint: Checkpoint) -> Checkpoint:
    """With the variables that its run would leave: the best ones under early stopping, or else their averages."""
    tensors = dict(checkpoint.tensors)
    best = {name.removeprefix(BEST_SCOPE): tensors[name] for name in tensors if name.startswith(BEST_SCOPE)}
    averages = {name: tensors[slot].astype(tensors[name].dtype) for name, slot in average_slots(tensors).items()}
    has_best = not checkpoint.state.get("stopping", {}).get("last_is_best")
    return Checkpoint(tensors | averages | (best if has_best else {}), checkpoint.state)


def average_slots(names: Collection[str]) -> dict[str, str]:
    """The variables of which training keeps a moving average, each with the name of that."""
    found = (re.fullmatch(rf"{OPTIMIZER_SCOPE}(?:_\d+)?/{AVERAGE_SLOT}/(.+)", name) for name in names)
    return {match[1]: match[0] for match in found if match and match[1] in names}


def _file_or_index(path: Path) -> Path:
    """A model that is saved in shards has an index in place of its file."""
    index = path.with_name(f"{path.name}.index.json")
    return index if not path.exists() and index.exists() else path


def restored_variables(graph: Graph, checkpoint: Checkpoint, path: Path, skip: Sequence[str] = ()) -> dict[str, Array]:
    """The graph's variables, and the state of its `minimize` nodes, as the checkpoint holds them."""
    for pattern in skip:
        if not any(matches(name, pattern) for name in graph.variables):
            raise TflError(
                f"--restore-skip {pattern} matches no variable",
                help=did_you_mean(pattern, graph.variables),
                code="unknown-name",
            )
    values, tensors = {}, checkpoint.tensors
    errors: list[Diagnostic] = []
    wanted = {
        name: node for name, node in graph.variables.items() if not any(matches(name, pattern) for pattern in skip)
    }
    for name, node in wanted.items():
        shape, dtype = declared_shape(Ref(node)), declared_dtype(Ref(node))
        help = f"to start it afresh, pass --restore-skip {name}"
        try:
            if name not in tensors:
                if name in checkpoint.state.get("unset", ()) or "local_variables" in node.collections:
                    continue
                similar = (
                    did_you_mean(name, tensors.keys() - graph.variables.keys()) if len(errors) < _MOST_ERRORS else None
                )
                raise TflError(f"{path} has no variable called {name}" + (f" ({similar})" if similar else ""))
            saved = tensors[name]
            if shape is not None and shapes_differ(shape, saved.shape):
                raise TflError(
                    f"{name} is {format_shape(shape)} in the graph and {format_shape(saved.shape)} in {path}"
                )
            values[name] = saved if dtype is None else convert(saved, dtype, f"{name} in {path}")
        except TflError as error:
            errors.append(error_at(node, str(error), help, "restore").first)
    if errors:
        more = [Diagnostic(f"{len(errors) - _MOST_ERRORS} more variables do not match", code="restore")]
        raise TflError.of(errors[:_MOST_ERRORS] + (more if len(errors) > _MOST_ERRORS else []))
    optimizers = tuple(f"{node.name}/" for node in graph.nodes if node.op.name == "minimize")
    return values | (
        {} if skip else {name: tensors[name] for name in tensors if name.startswith(optimizers) and name not in values}
    )


def class_lists(graph: Graph, checkpoint: Checkpoint | None) -> dict[str, Classes]:
    """A model's class lists by placeholder: the checkpoint's, and else the graph's. The caller may change them."""
    return copy.deepcopy(graph.document.classes | (checkpoint.state.get("classes", {}) if checkpoint else {}))


def saved_session(session: Session, classes: dict[str, Classes]) -> Checkpoint:
    record = run_record(session.graph.document, session.seed)
    inputs = recorded_inputs(session.graph.document.inputs)
    return snapshot(session.graph, session.values(), step=session.step, classes=classes, inputs=inputs, run=record)


def snapshot(graph: Graph, values: dict[str, Array], **state: object) -> Checkpoint:
    return Checkpoint(values, {**state, "unset": [name for name in graph.variables if name not in values]})
