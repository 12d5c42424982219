"""A training run's folder: its lock, its checkpoints and its log of metrics."""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tfl.engine.model.training_folder import (
    CHECKPOINTS,
    GRAPH,
    METRICS,
    MODEL,
    GraphCopy,
    checkpoint_path,
    list_checkpoints,
    newest_sound,
    saved_graph,
)
from tfl.graphio.data.checkpoints import FROZEN_FILE, Checkpoint, read_state, verified_state, write_checkpoint
from tfl.graphio.data.tensors.literals import to_json
from tfl.graphio.data.tensors.readers import read_archive
from tfl.graphio.diagnostics import TflError, announce
from tfl.graphio.writer import clear_leftovers, together, writing

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LEAST_FROZEN_BYTES = 2**16  # Below this, a checkpoint that stands alone is worth more than the space.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)  # As network file systems say it.


class RunFolder:
    def __init__(self, path: Path, keep: int) -> None:
        self.path, self.keep = path, keep
        self.unwritten: set[str] = set()  # The variables that training never changes.
        self._frozen: tuple[set[str], dict[str, str]] | None = None  # Those in a file of their own, and that file.
        self._frozen_count = 0  # Of such files.
        self._metrics: IO[bytes] | None = None
        self._resumed: dict[str, Any] = {}  # The state of the checkpoint that it goes on from.
        self._model_state: dict[str, Any] = {}  # That of the finished model which a resumed run finds.
        self.graph_copy: GraphCopy | None = None  # Until it is written, with the first checkpoint.
        self._checkpoints: deque[Path] | None = None  # The oldest first. Listing thousands for each save is slow.

    @contextlib.contextmanager
    def locked(self, has_checkpoints: bool = True) -> Iterator[None]:
        """The system drops the lock when its holder dies, so a killed run never blocks its own resume."""
        with contextlib.ExitStack() as stack:
            with writing(self.path):
                (self.path / (CHECKPOINTS if has_checkpoints else "")).mkdir(parents=True, exist_ok=True)
                if has_checkpoints and not os.access(self.path / CHECKPOINTS, os.W_OK):
                    raise PermissionError(f"{CHECKPOINTS} is read-only")
                stack.callback(_take_lock(self.path).release)
                for folder in (self.path, self.path / CHECKPOINTS, *(self.path / GRAPH).glob("**/")):
                    clear_leftovers(folder)
            stack.callback(self._close_metrics)
            yield

    def refuse_if_used(self) -> None:
        log = self.path / METRICS
        if list_checkpoints(self.path) or (self.path / MODEL).exists() or (log.exists() and log.stat().st_size):
            raise TflError(
                f"{self.path} already holds a run",
                help="go on with --resume, replace it with --overwrite, or choose another --out",
                code="used-folder",
            )

    def require_replaceable(self) -> None:
        if (self.path / MODEL).exists() and not (self.path / METRICS).exists():
            message = f"{self.path / MODEL} is not the model of a run, so --overwrite leaves it alone"
            raise TflError(message, help="choose another --out", code="used-folder")

    def clear(self) -> None:
        """Removes what a run wrote, and nothing else. The next run's graph replaces the old one."""
        own = [MODEL, "curves.svg", "failed-batch.npz", "events.out.tfevents.*"]
        own += [f"{CHECKPOINTS}/{name}" for name in ("step-*.safetensors", "step-*.damaged", "frozen-*.safetensors")]
        with writing(self.path):
            for path in [path for pattern in (*own, METRICS) for path in self.path.glob(pattern)]:
                path.unlink()

    def resume(self) -> Checkpoint | None:
        checkpoint, damaged = newest_sound(self.path)
        if (self.path / MODEL).exists():
            if checkpoint is None:
                raise self._finished_error("and no sound checkpoint to go on from")
            with contextlib.suppress(TflError):  # A damaged model is no loss.
                self._model_state = verified_state(self.path / MODEL)
        log = self.path / METRICS
        if not checkpoint and log.exists() and not any(self.records()) and b"\n" in log.read_bytes():
            raise TflError(f"{log} is not the log of a run", help="choose another --out", code="used-folder")
        self._resumed = checkpoint.state if checkpoint else {}
        if frozen := self._resumed.get("frozen"):
            self._frozen = set(read_archive(self.path / CHECKPOINTS / frozen["file"]).entries), frozen
        with writing(self.path):
            for path in damaged:  # Or they would count as the newest when old ones are removed.
                path.replace(path.with_suffix(".damaged"))
        return checkpoint

    def spare_model(self, last_step: int) -> None:
        """Refuses a run that would replace a finished model by one with less training."""
        if last_step < (steps := self._model_state.get("step", -1)):
            raise self._finished_error(f"of {steps:,} steps, and this run would end after {last_step:,}")

    def _finished_error(self, problem: str) -> TflError:
        help = f"to train it further, pass --restore {self.path / MODEL} and another --out"
        return TflError(f"{self.path} holds a finished model {problem}", help=help, code="used-folder")

    def save_model(self, model: Checkpoint) -> None:
        if self._model_state.get("step") != self._resumed.get("step") or self._replaces(self._model_state, model.state):
            write_checkpoint(self.path / MODEL, model)
        elif self._is_edited(model.state):
            message = f"no step was left to train, so {self.path} keeps its earlier graph and figures"
            announce(message, "train it afresh with --overwrite, or longer if it has not stopped early")

    def _replaces(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
        """What was not trained further stays as it is, unless the same graph was measured on other data."""

        def measured(state: Mapping[str, Any]) -> str:
            sources = state.get("run", {}).get("sources", {}).get("validation", {})
            return json.dumps([state.get("stopping"), state.get("figures"), sources], sort_keys=True)

        return new["step"] != old.get("step") or (measured(old) != measured(new) and not self._is_edited(new))

    def _is_edited(self, state: Mapping[str, Any]) -> bool:
        has_other_files = self.graph_copy and saved_graph(self.path) and not self.graph_copy.is_in(self.path)
        return bool(has_other_files) or self._resumed.get("run", {}).get("set", {}) != state["run"]["set"]

    def records(self) -> Iterator[tuple[dict[str, Any], int]]:
        """The log's whole lines, each with the offset of its end."""
        end = 0
        with contextlib.suppress(FileNotFoundError, ValueError), open(self.path / METRICS, "rb") as file:
            for line in file:
                record = json.loads(line)
                if not line.endswith(b"\n") or not isinstance(record, dict) or "step" not in record:
                    return
                end += len(line)
                yield record, end

    def open_metrics(self, step: int) -> None:
        """Opens the log for the steps after `step`, and cuts off whatever it already says about them."""
        with writing(self.path / METRICS):
            end = max((end for record, end in self.records() if record["step"] <= step), default=0)
            self._metrics = open(self.path / METRICS, "ab", buffering=0)  # noqa: SIM115
            self._metrics.truncate(end)

    def log(self, record: Mapping[str, Any]) -> None:
        assert self._metrics
        line = to_json(record).encode() + b"\n"
        with writing(self.path / METRICS):
            if (written := self._metrics.write(line)) < len(line):
                self._metrics.truncate(self._metrics.tell() - written)
                raise OSError("no space left on device")

    def _close_metrics(self) -> None:
        if self._metrics:
            self._metrics.close()

    def save(self, checkpoint: Checkpoint) -> Path:
        """Old checkpoints go only once the new one, and the log up to it, are on disk."""
        path = checkpoint_path(self.path, checkpoint.state["step"])
        is_new = self._replaces(self._resumed, checkpoint.state) or not path.exists()
        # An edited graph appears only with its checkpoint. One that exists is not moved aside, as a set's files are.
        with writing(path), contextlib.nullcontext() if path.exists() else together():
            if self.graph_copy and (is_new or not saved_graph(self.path)):
                self.graph_copy.write(self.path)
                self.graph_copy = None
            if not is_new:
                return path
            if self._metrics:
                os.fsync(self._metrics.fileno())
            write_checkpoint(path, self._without_frozen(checkpoint))
        with writing(path):
            if self._checkpoints is None:
                self._checkpoints = deque(reversed(list_checkpoints(self.path)))
                self._frozen_count = len(self._frozen_files())
            elif self._checkpoints[-1] != path:
                self._checkpoints.append(path)
            while len(self._checkpoints) > self.keep:
                self._checkpoints.popleft().unlink(missing_ok=True)
            if self._frozen_count > 1:
                self._remove_unused_frozen()
        return path

    def _without_frozen(self, checkpoint: Checkpoint) -> Checkpoint:
        """Writes the variables that never change to a file of their own, unless that has been done."""
        frozen = {name: x for name, x in checkpoint.tensors.items() if name in self.unwritten and x.dtype.kind != "T"}
        if sum(value.nbytes for value in frozen.values()) < _LEAST_FROZEN_BYTES:
            return checkpoint
        if self._frozen is None or self._frozen[0] != frozen.keys():
            numbers = [int(path.stem.removeprefix("frozen-")) for path in self._frozen_files()]
            file = f"frozen-{max(numbers, default=0) + 1}.safetensors"
            checksum = write_checkpoint(self.path / CHECKPOINTS / file, Checkpoint(frozen))
            self._frozen = set(frozen), {"file": file, "checksum": checksum}
        rest = {name: value for name, value in checkpoint.tensors.items() if name not in frozen}
        return Checkpoint(rest, checkpoint.state | {"frozen": self._frozen[1]})

    def _frozen_files(self) -> list[Path]:
        return [path for path in (self.path / CHECKPOINTS).iterdir() if FROZEN_FILE.fullmatch(path.name)]

    def _remove_unused_frozen(self) -> None:
        """There are several only if a run was killed before its first checkpoint, or resumed with another `freeze`."""
        with contextlib.suppress(TflError):
            used = {read_state(path).get("frozen", {}).get("file") for path in self._checkpoints or ()}
            for path in (path for path in self._frozen_files() if path.name not in used):
                path.unlink()
        self._frozen_count = len(self._frozen_files())


def _take_lock(folder: Path) -> BaseFileLock:
    import filelock

    path, help = folder / ".lock", "stop it, or choose another --out"
    lock: BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        try:
            lock.acquire(blocking=False)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            # The lock is then a file's existence. The library sees whether its maker lives, if that ran on this host.
            lock = filelock.SoftFileLock(f"{path}.held")
            help += f"; if there is none, remove {lock.lock_file}"
            lock.acquire(blocking=False)
    except filelock.Timeout:
        raise TflError(f"another tfl process is training in {folder}", help=help, code="locked") from None
    return lock
