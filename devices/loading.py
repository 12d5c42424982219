"""Opens a model on this machine, through its cache, and starts sessions on its devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tfl.engine.graph.nodes import Graph
from tfl.engine.model.model import Built, Model, ModelFiles, built_afresh
from tfl.engine.program.storage_formats import QUANTIZED_TO
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.execution.partition import Plan
from tfl.engine.runtime.lowering.traces import Traces
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import TflError, announce, listed

if TYPE_CHECKING:
    from tfl.graphio.syntax.document import Document

PRECISIONS = ("float32", "bfloat16", "int8")


@dataclass(frozen=True)
class Runtime:
    """Where and how steps run."""

    device: str = "auto"
    devices: Sequence[str] = ()  # To place the nodes on, in place of one device.
    optimize: bool = True
    quantize: str | None = None
    world: World = ALONE
    on_compile: Callable[[Plan], None] = lambda plan: None
    precision: str | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise TflError(f"precision must be {listed(PRECISIONS, 'or')}, and is {self.precision}", code="argument")
        if self.quantize not in (None, *QUANTIZED_TO):
            raise TflError(f"quantize must be {listed(QUANTIZED_TO, 'or')}, and is {self.quantize}", code="argument")
        if self.precision == "int8" and self.quantize not in (None, "int8", "int4"):
            message = f"the precision int8 needs weights in int8 or int4, and they are to be in {self.quantize}"
            raise TflError(message, help="quantize to int8 or int4", code="argument")

    @property
    def weight_format(self) -> str | None:
        return self.quantize or ("int8" if self.precision == "int8" else None)

    def open(self, files: ModelFiles) -> Model:
        """Uses the cache. The graph may then lack what only the commands that rewrite or describe one need."""
        if not self._may_use_cache:
            return files.open()
        graph, traces, _ = _cached(files.graph_file, files.settings, files.graph)
        return files.open(graph, traces)

    def build(self, document: Document) -> Built:
        """Like `open`, for a caller that has read the document and goes on using it, as training does."""
        if not self._may_use_cache:
            return built_afresh(document)

        def read() -> Graph:
            from tfl.engine.graph.build import build_graph

            return build_graph(document)

        built = _cached(document.source.path, document.essence(), read)
        built.graph.document = document
        return built

    @property
    def _may_use_cache(self) -> bool:
        """A plugin's code may depend on anything, and placing needs a step's whole trace."""
        from tfl.devices.plugins.devices import REGISTERED

        return not REGISTERED and not self.devices and self.world.size == 1

    def start(
        self, model: Model, shares_batches: bool = False, precision: str | None = None, **options: Any
    ) -> Session:
        """With `shares_batches` each rank takes a share of each batch, unless a device's name has a worker, which
        splits the graph instead. `precision` is the job's own, if the user chose none. `options` are the session's."""
        from tfl.devices.discovery import Machine

        names = {*self.devices, *(node.device or "" for node in model.graph.nodes)} if shares_batches else {"worker:"}
        is_split = any(name.lower().startswith("worker:") for name in names)
        world, replicas = (self.world, ALONE) if is_split else (ALONE, self.world)
        precision = self.precision or precision or "float32"
        quantize = self.quantize or _recorded_format(model, precision) or self.weight_format
        machine = Machine("numpy" if self.devices else self.device, world, replicas, precision)
        if self.devices:
            from tfl.devices.cluster.topology import open_topology
            from tfl.engine.placement.placer import Placer

            placer = Placer(model.graph, open_topology(self.devices, machine), world)
            options = {"placer": placer, "device_of": placer.device_of} | options
        return Session(
            model.graph,
            machine,
            model.new_state(),
            seed=model.seed,
            optimize=self.optimize,
            quantize=quantize,
            traces=model.traces,
            on_compile=self.on_compile,
            **options,
        )


def _recorded_format(model: Model, precision: str) -> str | None:
    """What was trained over quantized weights has learnt to suit them."""
    if (name := model.record.get("quantize")) not in (("int8", "int4") if precision == "int8" else QUANTIZED_TO):
        return None
    announce(f"using --quantize {name}, as the run did")
    return str(name)


def _cached(file: str, options: object, read: Callable[[], Graph]) -> Built:
    from tfl.devices.cache.graphs import open_graph

    graph, token, lookups = open_graph(file, options, read)
    if token is None:
        return Built(graph, Traces(), lookups)
    from tfl.devices.cache.traces import TraceCache

    return Built(graph, TraceCache(graph, token), lookups)
