"""What a run leaves in its folder: the log of metrics, TensorBoard's events, checkpoints, curves and the model."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfl.engine.graph.nodes import Graph
from tfl.engine.model.training_folder import MODEL
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.lowering.traces import Traces
from tfl.engine.tools.description import drawn_nodes, drawn_roots
from tfl.engine.training.folder import RunFolder
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.data.outputs.results import flattened, write_npz
from tfl.graphio.reports.curves import Points, draw_curves
from tfl.graphio.reports.events import EventFile, event_path, graph_drawing
from tfl.graphio.writer import write_text, writing

_RECORD_KEYS = ("step", "epoch", "validation")  # A metric with one of these names is logged as metrics/NAME.
_WAITING_SECONDS = 0.25
_SCALAR_POINTS = 1000  # About how often in a run TensorBoard gets scalars.


class Recorder:
    """Writes nothing, as all ranks but the first must."""

    def log(self, step: int, epoch: int, values: Mapping[str, float], validation: Mapping[str, float] | None) -> None:
        pass

    def summaries(self, step: int, results: Mapping[str, Any]) -> None:
        pass

    def save(self, checkpoint: Checkpoint) -> Path:
        return Path()

    def save_batch(self, feeds: Mapping[str, Array]) -> Path:
        return Path()

    def finish(self, model: Checkpoint) -> Path:
        return Path()

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class FolderRecorder(Recorder):
    def __init__(self, folder: RunFolder, graph: Graph, traces: Traces, done: int, total: int) -> None:
        self.folder, self.graph, self.total = folder, graph, total
        self._waiting: list[Any] = []
        self._written = 0.0
        folder.open_metrics(done)
        with writing(path := event_path(folder.path)):
            self.events = EventFile(path, open(path, "wb"), done + 1)  # noqa: SIM115
        self.events.graph(traces.facts_or("drawing", lambda: graph_drawing(drawn_nodes(graph, drawn_roots(graph)))))

    def log(self, step: int, epoch: int, values: Mapping[str, float], validation: Mapping[str, float] | None) -> None:
        """Steps are written several at a time, since a step leaves the processor's caches cold for this code."""
        self._waiting.append((step, epoch, values, validation))
        if time.monotonic() - self._written > _WAITING_SECONDS:
            self._write_waiting()

    def _write_waiting(self) -> None:
        waiting, self._waiting, self._written = self._waiting, [], time.monotonic()
        for entry in waiting:
            self._write(*entry)

    def _write(
        self, step: int, epoch: int, values: Mapping[str, float], validation: Mapping[str, float] | None
    ) -> None:
        scalars = {f"metrics/{name}" if name in _RECORD_KEYS else name: value for name, value in values.items()}
        self.folder.log({"step": step, "epoch": epoch, **scalars, **({"validation": validation} if validation else {})})
        if validation or step == self.total or step % ceil_div(self.total, _SCALAR_POINTS) == 0:
            held_out = {f"validation/{name}": value for name, value in (validation or {}).items()}
            self.events.scalars(step, scalars | held_out)

    def summaries(self, step: int, results: Mapping[str, Any]) -> None:
        self._write_waiting()  # TensorBoard wants the steps in order.
        for name, values in flattened(dict(results)).items():
            if values.dtype.kind != "T":
                self.events.tensor(step, name, values, may_be_images=name not in self.graph.variables)

    def save(self, checkpoint: Checkpoint) -> Path:
        self._write_waiting()
        return self.folder.save(checkpoint)

    def save_batch(self, feeds: Mapping[str, Array]) -> Path:
        write_npz(path := self.folder.path / "failed-batch.npz", dict(feeds), is_update=True)
        return path

    def finish(self, model: Checkpoint) -> Path:
        self.folder.save_model(model)
        write_text(self.folder.path / "curves.svg", draw_curves(logged_curves(self.folder)), is_update=True)
        return self.folder.path / MODEL

    def flush(self) -> None:
        self.events.flush()

    def close(self) -> None:
        with contextlib.closing(self.events):
            self._write_waiting()


def logged_curves(folder: RunFolder, by_epoch: bool = False) -> dict[str, dict[str, Points]]:
    """For each figure, its `training` and perhaps its `validation` line. `by_epoch` averages each epoch's steps."""
    groups: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(dict)  # The last step, a sum and a count.
    for record, _ in folder.records():
        for line, values in (("training", record), ("validation", record.get("validation", {}))):
            group = record.get("epoch", 0) if by_epoch and line == "training" else record["step"]
            for name in (name for name in values if line != "training" or name not in _RECORD_KEYS):
                _, total, count = groups[name, line].get(group, (0, 0, 0))
                groups[name, line][group] = [record["step"], total + float(values[name]), count + 1]
    charts: dict[str, dict[str, Points]] = defaultdict(dict)
    for (name, line), points in groups.items():
        charts[name][line] = [(step, total / count) for step, total, count in points.values()]
    return dict(charts)
