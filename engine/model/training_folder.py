"""A training folder as a model: its checkpoints, and its copy of the graph."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from tfl.engine.graph.objective import OPTIMIZER_SCOPE
from tfl.engine.ops.optimizer_wrappers import AVERAGE_SLOT
from tfl.graphio.data.checkpoints import Checkpoint, read_checkpoint
from tfl.graphio.data.tensors.file_bytes import Contents, parsing, raw_contents
from tfl.graphio.data.tensors.settings import has_settings, settings_text
from tfl.graphio.diagnostics import TflError, notify, warning
from tfl.graphio.files import Lookup, confined_path, read_bytes, require_inside
from tfl.graphio.input_watch import note_input, require_unchanged
from tfl.graphio.syntax.document import Document
from tfl.graphio.writer import atomic_file, make_folder, together, write_text

CHECKPOINTS, GRAPH, METRICS, MODEL = "checkpoints", "graph", "metrics.jsonl", "model.safetensors"
TUNING_RUN = "training"  # In the folder of a fine-tuned published model, that of its run.
TABLE_GRAPH = "model.yaml"  # What tfl writes for a table, for the user to edit.
SWEEP_INDEX = "sweep.json"  # Beside the runs of a sweep's trials.
BEST_SCOPE = "train/best/"  # Where a checkpoint keeps the best variables so far.
_INDEX = "tfl-graph.json"  # In the folder GRAPH. It names the main file, and the folder that the original lay in.


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:08d}.safetensors"


def folder_of_run(path: Path) -> Path:
    """Given that folder, or one of its files."""
    folder = path if path.is_dir() else path.parent
    return folder.parent if folder.name == CHECKPOINTS else folder


def list_checkpoints(folder: Path) -> list[Path]:
    """Those in a training folder, or in its folder of checkpoints. The newest comes first."""
    paths = (folder / CHECKPOINTS if (folder / CHECKPOINTS).is_dir() else folder).glob("step-*.safetensors")
    steps = {path: int(match[1]) for path in paths if (match := re.fullmatch(r"step-(\d{8,})", path.stem))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def newest_sound(folder: Path) -> tuple[Checkpoint | None, list[Path]]:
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
            notify(warning(f"passing over a damaged checkpoint: {error}", code="damaged"))
            damaged.append(path)
    return None, damaged


def open_checkpoint(path: Path) -> Checkpoint:
    """What `--restore` names: a file, a training folder, or a published model's folder."""
    if not path.is_dir():
        return read_checkpoint(_file_or_index(path))
    note_input(path / METRICS)  # So that no output replaces it.
    checkpoint, model = newest_sound(path)[0], _file_or_index(path / MODEL)
    if checkpoint is None and not model.exists():
        raise TflError(
            f"{path} holds no sound checkpoint", help="name a training folder or a .safetensors file", code="file"
        )
    return as_model(checkpoint) if checkpoint else read_checkpoint(model)


def as_model(checkpoint: Checkpoint) -> Checkpoint:
    """With the variables that its run would leave: the best ones under early stopping, or else their averages."""
    tensors = dict(checkpoint.tensors)
    best = {name.removeprefix(BEST_SCOPE): tensors[name] for name in tensors if name.startswith(BEST_SCOPE)}
    averages = {
        name: tensors[slot].astype(tensors[name].dtype, copy=False) for name, slot in average_slots(tensors).items()
    }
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


class SavedGraph(NamedTuple):
    file: Path
    moved_from: Path  # The original's folder, in which its data is found.
    run_folder: Path  # The copy of the run's working directory, which has the files that `--set` named.


def saved_graph(folder: Path) -> SavedGraph | None:
    """None unless `folder` is a training folder that holds its graph."""
    if not os.path.isfile(index := folder / GRAPH / _INDEX):
        return None
    with parsing(str(index)):
        entries = json.loads(read_bytes(index))
        # While the run lies where it was made, the original is found from it. Otherwise as from where it was trained.
        back = Path(os.path.normpath(folder / entries["way_back"]))
        is_in_place = os.path.realpath(back / entries["way_here"]) == os.path.realpath(folder)
        moved_from = back if is_in_place else Path(entries["moved_from"])
        saved = SavedGraph(folder / GRAPH / entries["file"], moved_from, folder / GRAPH / entries["run_folder"])
    require_inside(entries["file"], saved.file, folder / GRAPH, ())
    return saved


class GraphCopy:
    """A graph file and all that it includes and loads, as they were when it was built."""

    def __init__(self, document: Document, lookups: Iterable[Lookup]) -> None:
        named = {lookup: Path(os.path.abspath(confined_path(*lookup))) for lookup in lookups}
        main = Path(os.path.abspath(document.source.path.replace("<stdin>", "stdin.yaml")))
        paths = [path for path in named.values() if path != main and has_settings(path)]
        is_used = any(lookup.folder == document.run_folder for lookup in named)
        run_folder = Path(os.path.abspath(document.run_folder)) if is_used else main.parent
        self._top = Path(os.path.commonpath([run_folder, *(path.parent for path in (main, *paths))]))
        self._run_folder = run_folder.relative_to(self._top)
        self._main, self._origin = main.relative_to(self._top), document.data_folder
        self._contents: dict[Path, Contents] = {
            path: raw_contents(path) if path.exists() else settings_text(path).encode() for path in paths
        }
        self._modes = {path: stat.S_IMODE(path.stat().st_mode) | 0o600 for path in (main, *paths) if path.exists()}
        absolute = {lookup.name: path for lookup, path in named.items() if os.path.isabs(lookup.name)}
        for one in document.with_includes():
            text, path = one.source.text, main if one is document else Path(os.path.abspath(one.source.path))
            for name, target in absolute.items():  # The copy must not reach back to the original's files.
                text = text.replace(name, Path(os.path.relpath(target, path.parent)).as_posix())
            self._contents[path] = text.encode()

    @staticmethod
    def require_room(folder: Path) -> None:
        if (folder / GRAPH).exists() and not saved_graph(folder) and not _has_no_files(folder / GRAPH):
            message = f"{folder / GRAPH} is in the way of the run's copy of its graph"
            raise TflError(message, help="choose another --out", code="used-folder")

    def is_in(self, folder: Path) -> bool:
        copies = {folder / GRAPH / path.relative_to(self._top): contents for path, contents in self._contents.items()}
        return all(copy.is_file() and memoryview(raw_contents(copy)) == contents for copy, contents in copies.items())

    def write(self, folder: Path) -> None:
        """The index goes first, since it tells what a killed run has left from a folder of the user's."""
        index = {"file": self._main, "run_folder": self._run_folder, "moved_from": way(Path(), self._origin)}
        index |= {"way_back": way(folder, self._origin), "way_here": way(self._origin, folder)}
        with together():
            make_folder(folder / GRAPH)
            text = json.dumps({key: path.as_posix() for key, path in index.items()})
            write_text(folder / GRAPH / _INDEX, text + "\n", is_update=True)
            make_folder(folder / GRAPH / self._run_folder)
            for path, contents in self._contents.items():
                make_folder((copy := folder / GRAPH / path.relative_to(self._top)).parent)
                with atomic_file(copy, is_update=True, mode=None if copy.exists() else self._modes.get(path)) as file:
                    file.write(contents)
            require_unchanged(self._contents.values())


def way(start: Path, end: Path) -> Path:
    with contextlib.suppress(ValueError):  # On Windows they may lie on two drives.
        return Path(os.path.relpath(end, start))
    return end.absolute()


def _has_no_files(folder: Path) -> bool:
    """Apart from the hidden ones that a killed writer leaves."""
    return folder.is_dir() and all(path.is_dir() or path.name.startswith(".") for path in folder.rglob("*"))
