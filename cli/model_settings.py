"""How a model is opened, for the command line and `tfl.api` alike."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tfl.cli.cluster.ranks import current_world
from tfl.engine.program.world import ALONE, World
from tfl.graphio.diagnostics import notify

if TYPE_CHECKING:
    from tfl.engine.graph.nodes import Graph
    from tfl.engine.runtime.session import Session
    from tfl.graphio.data.checkpoints import Checkpoint
    from tfl.graphio.syntax.document import Document


@dataclass
class ModelSettings:
    device: str = "auto"
    device_list: Sequence[str] = ()
    replacements: dict[str, str] = field(default_factory=dict)
    roots: Sequence[Path] = ()
    restore: Path | None = None
    restore_skip: Sequence[str] = ()
    seed: int | None = None
    no_optimize: bool = False
    quantize: str | None = None

    def checkpoint(self) -> Checkpoint | None:
        return self._checkpoint

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint | None:
        if self.restore is None:
            return None
        from tfl.engine.model.restoring import open_checkpoint

        return open_checkpoint(self.restore, notify)

    def document(self, file: str) -> Document:
        from tfl.engine.model.model_record import adopt
        from tfl.graphio.models import read_document

        adopt(document := read_document(file, self.roots), self.checkpoint())
        return self.configured(document, self.checkpoint())

    def configured(self, document: Document, checkpoint: Checkpoint | None, is_resumed: bool = False) -> Document:
        """Settles the `--set` values and the seed: those given here, and else those of the checkpoint's run."""
        from tfl.engine.model.run_record import apply_replacements, chosen_seed, record_of

        for name, text in self.replacements.items():
            document.replace_node(name, text)
        if record := record_of(checkpoint):
            apply_replacements(document, record)
            self.seed = chosen_seed(document, record, self.seed, is_resumed)
        return document

    def graph(self, file: str) -> Graph:
        from tfl.engine.graph.build import build_graph

        return build_graph(self.document(file))

    def open_for_running(self, file: str) -> Session:
        """Uses the cache. The session's graph may then lack what only the commands that rewrite or describe need."""
        from tfl.devices.cache.graphs import open_graph
        from tfl.devices.plugins.devices import REGISTERED
        from tfl.engine.model.run_record import record_of
        from tfl.graphio.importers.formats import model_file

        checkpoint = self.checkpoint()
        # A plugin's code may depend on anything, and placing needs a step's whole trace.
        if REGISTERED or self.device_list or current_world().size > 1:
            return self.session(self.graph(file), checkpoint)
        learnt = [checkpoint.state.get(key) for key in ("classes", "inputs")] if checkpoint else []
        options = (self.replacements, list(self.roots), self.seed, record_of(checkpoint), learnt)
        graph, self.seed, token = open_graph(str(model_file(file)), options, lambda: (self.graph(file), self.seed))
        session = self.session(graph, checkpoint)
        if token:
            from tfl.devices.cache.traces import TraceCache

            session.traces = TraceCache(graph, token)
        return session

    def session(
        self, graph: Graph, checkpoint: Checkpoint | None, device: str | None = None, replicas: World = ALONE
    ) -> Session:
        from tfl.devices.discovery import Machine
        from tfl.engine.runtime.session import Session

        world = current_world() if replicas.size == 1 else ALONE
        machine = Machine("numpy" if self.device_list else device or self.device, world, replicas)
        session = Session(graph, machine, self.seed, not self.no_optimize)
        session.quantize = self.quantize
        if self.device_list:
            from tfl.devices.cluster.topology import open_topology
            from tfl.engine.placement.placer import Placer

            session.placer = placer = Placer(graph, open_topology(self.device_list, machine), world)
            session.device_of = placer.device_of
        if checkpoint and self.restore:
            from tfl.engine.model.restoring import restored_variables

            session.variables |= restored_variables(graph, checkpoint, self.restore, self.restore_skip)
        return session
