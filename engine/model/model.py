"""A model is opened here, from any file or folder that tfl takes, and is then fixed."""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tfl.engine.graph.nodes import Graph, Ref, needed_by
from tfl.engine.model.run_record import Record, apply_replacements, chosen_seed, record_of
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.device import Resident, Stored, to_host
from tfl.engine.runtime.lowering.traces import Traces
from tfl.engine.runtime.state.state import State
from tfl.graphio.diagnostics import TflError, announce, listed
from tfl.graphio.files import Lookup, is_gguf, require_inside, watching_lookups
from tfl.graphio.importers.formats import is_model_file, model_file

if TYPE_CHECKING:  # A warm start of a plain graph needs none of these, nor what the methods below import.
    from tfl.engine.model.recipe import Recipe
    from tfl.graphio.data.checkpoints import Checkpoint
    from tfl.graphio.importers.published.adapters import Adapter
    from tfl.graphio.syntax.document import Document


# ORG/NAME, or its page. A name that ends like a file's, or lies in the usual folder of runs, is meant as a path.
_HUB_NAME = re.compile(r"(?:https://huggingface\.co/)?(?!runs/)(\w[\w-]*/(?![\w.-]*\.[a-z]+$)\w[\w.-]*)/?")


@dataclass(frozen=True)
class Model:
    graph: Graph
    weights: Mapping[str, Stored] = field(default_factory=dict)  # Those that were restored. They are read-only.
    step: int = 0
    record: Record = field(default_factory=dict)  # Of the run that trained it.
    restored_from: Path | None = None
    traces: Traces = field(default_factory=Traces)

    @property
    def seed(self) -> int:
        document = self.graph.document
        return document.seed if document.given_seed is None else document.given_seed

    @functools.cached_property
    def recipe(self) -> Recipe:
        from tfl.engine.model.recipe import Recipe

        is_trained = bool(self.weights) or self.graph.document.source.imported or bool(self.graph.document.inputs)
        return Recipe(self.graph, may_learn=not is_trained)

    def widened_weights(self) -> dict[str, Array]:
        """Each in its variable's type, however few bits its file has for it."""
        return {name: to_host(value) for name, value in self.weights.items()}

    def new_state(self) -> State:
        return State(dict(self.weights), self.step)

    def random_weights(self, fetches: Iterable[Ref], written: Iterable[str] = ()) -> list[str]:
        """The variables that `fetches` need which were drawn at random, and neither restored nor `written` since."""
        known = {*self.weights, *written}
        variables = (node for node in needed_by(fetches, self._refs(known)) if node.is_variable)
        return [
            node.name
            for node in variables
            if node.name not in known and any(other.op.family == "Random" for other in needed_by(node.inputs))
        ]

    def _refs(self, names: Iterable[str]) -> set[Ref]:
        return {Ref(self.graph.variables[name]) for name in names if name in self.graph.variables}

    def require_trained(self, fetches: Iterable[Ref], written: Iterable[str] = ()) -> None:
        if names := self.random_weights(fetches, written):
            message = f"{listed(names, most=3)} would have random values, since nothing has restored them"
            raise TflError(
                message, help="name a training folder as the model, or pass --restore PATH", code="untrained"
            )


class Built(NamedTuple):
    graph: Graph
    traces: Traces
    lookups: Sequence[Lookup]  # How the graph names the files that it loads.


def built_afresh(document: Document) -> Built:
    from tfl.engine.graph.build import build_graph

    with watching_lookups((lookups := list[Lookup]()).append):
        return Built(build_graph(document), Traces(), lookups)


@dataclass(frozen=True)
class ModelOptions:
    replacements: Mapping[str, str] = field(default_factory=dict)
    roots: Sequence[Path] = ()
    restore: Path | None = None
    restore_skip: Sequence[str] = ()
    seed: int | None = None


class ModelFiles:
    """The steps of opening a model. Most callers want only `open`; those that check or rewrite a graph stop between."""

    def __init__(self, path: str, options: ModelOptions) -> None:
        if path.startswith("hf:"):
            from tfl.graphio.importers.published.hub import hub_folder

            path = str(hub_folder(path))
        elif not os.path.lexists(path.partition("/")[0] or "/") and (name := _HUB_NAME.fullmatch(path)):
            raise TflError(f"{path} does not exist", help=f"for the published model, write hf:{name[1]}", code="file")
        self.adapter: Adapter | None = None  # If the model is one, all else here describes its base.
        if os.path.isfile(os.path.join(path, "adapter_config.json")):
            from tfl.graphio.importers.published.adapters import Adapter

            self.adapter = Adapter(Path(path))
            path = str(self.adapter.base_path())
        self.options, self.roots, self.weights_path = options, tuple(options.roots), options.restore
        self.graph_file = str(model_file(path)) if is_model_file(path) else path
        self.moved_from: Path | None = None
        self.run_folder = Path()
        self.given_path = path
        self.folder: Path | None = None  # The training folder that is the model, if it is one.
        self.published: Path | None = None  # The Hugging Face folder or GGUF file that is the model, if it is one.
        if Path(path).is_dir() and not is_model_file(path) and path != "-":
            self._find_in_folder(Path(path))
        elif is_gguf(path):
            self.published, self.weights_path = Path(path), self.weights_path or Path(path)

    def _find_in_folder(self, folder: Path) -> None:
        from tfl.engine.model.training_folder import GRAPH, METRICS, TUNING_RUN, open_checkpoint, saved_graph

        if saved := saved_graph(folder):
            self.given_path = self.graph_file = str(saved.file)
            self.moved_from, self.roots = saved.moved_from, (*self.roots, folder / GRAPH)
            self.folder, self.weights_path, self.run_folder = folder, self.weights_path or folder, saved.run_folder
        elif (folder / "config.json").is_file():
            from tfl.graphio.importers.published.folders import require_readable

            require_readable(folder, needs_weights=self.weights_path is None)
            self.published, self.graph_file = folder, str(folder / "config.json")
            self.weights_path = self.weights_path or folder
        elif saved_graph(folder / TUNING_RUN):  # A fine-tuning that was stopped.
            self._find_in_folder(folder / TUNING_RUN)
        elif (folder / METRICS).is_file():
            open_checkpoint(folder)  # A run that has saved nothing gets that error.
            help = f"name the graph that was trained, and add --restore {folder}, or --out {folder} --resume"
            raise TflError(f"{folder} is a training folder that holds no copy of its graph", help=help, code="file")

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        if self.weights_path is None:
            return None
        from tfl.engine.model.training_folder import open_checkpoint

        return open_checkpoint(self.weights_path)

    @property
    def settings(self) -> object:
        """All that decides the graph, apart from the files that it reads."""
        learnt = [self.checkpoint.state.get(key) for key in ("classes", "inputs", "run")] if self.checkpoint else []
        settings = dict(self.options.replacements), self.roots, self.options.seed, self.moved_from, learnt
        if self.published:
            from tfl.graphio.importers.published.folders import own_families

            return settings, own_families(), self.adapter and (os.path.abspath(self.adapter.folder), self.adapter.rank)
        return settings

    def as_written(self, trainable: bool = False) -> Document:
        from tfl.graphio.models import read_document

        document = read_document(self.given_path, self.roots, trainable)
        if self.adapter:
            from tfl.graphio.importers.published.families import adapted_document

            document = adapted_document(document, self.adapter)
        document.moved_from, document.run_folder = self.moved_from, self.run_folder
        self._take_own_weights(document)
        return document

    def again(self, replacements: Mapping[str, str]) -> ModelFiles:
        """For another run of the same files, with further `--set` values."""
        other = copy.copy(self)
        other.options = replace(self.options, replacements={**self.options.replacements, **replacements})
        vars(other).pop("checkpoint", None)  # A run takes its tensors over.
        return other

    def on_begun(self) -> None:
        """Called when a run of these files has passed all its checks."""

    def _take_own_weights(self, document: Document) -> None:
        """Those that the graph file names, unless the user has named others."""
        if self.weights_path is None and document.weights and (name := document.weights.file):
            require_inside(name, document.folder / name, document.folder, document.roots)
            self.weights_path = document.folder / name
            vars(self).pop("checkpoint", None)

    def configure(self, document: Document, checkpoint: Checkpoint | None, is_resumed: bool = False) -> Document:
        """Settles the `--set` values and the seed: those of the options, and else those of the checkpoint's run."""
        for name, text in self.options.replacements.items():
            document.replace_node(name, text)
        document.given_seed = self.options.seed
        if record := record_of(checkpoint):
            apply_replacements(document, record)
            document.given_seed = chosen_seed(document, record, self.options.seed, is_resumed)
        return document

    def document(self, outputs: Sequence[str] = ()) -> Document:
        """With what the restored run learnt from its data, and with only these outputs if there are any."""
        document = self.as_written()
        if self.checkpoint:
            from tfl.engine.model.recipe import adopt

            adopt(document, self.checkpoint)
        document.keep_only(outputs)
        return self.configure(document, self.checkpoint)

    def graph(self, outputs: Sequence[str] = ()) -> Graph:
        from tfl.engine.graph.build import build_graph

        return build_graph(self.document(outputs))

    def open(self, graph: Graph | None = None, traces: Traces | None = None, may_ignore: bool = False) -> Model:
        """`graph` is what `self.graph()` gives, if the caller has that already."""
        graph, traces = graph or self.graph(), traces or Traces()
        self._take_own_weights(graph.document)
        checkpoint = self.checkpoint
        if checkpoint is None or self.weights_path is None:
            return Model(graph, traces=traces)
        from tfl.engine.model.restoring import restored_variables
        from tfl.engine.model.training_folder import MODEL

        record, skip, changes = record_of(checkpoint), self.options.restore_skip, {}
        if self.adapter and not (self.options.restore and record.get("base")):  # Which has changes of its own.
            from tfl.engine.model.adapting import LORA_VARIABLES, adapter_weights

            skip, changes = [*skip, *LORA_VARIABLES], adapter_weights(graph, self.adapter)
            record |= {"quantize": self.adapter.quantize} if self.adapter.quantize else {}
        checkpoint = self.completed(checkpoint, graph, self.weights_path)
        weights = restored_variables(graph, checkpoint, self.weights_path, skip, may_ignore) | changes
        for array in (value for value in weights.values() if not isinstance(value, Resident)):
            array.flags.writeable = False
        step = checkpoint.state.get("step", 0)
        if self.folder and self.folder == self.weights_path and not (self.folder / MODEL).exists():
            announce(
                f"{self.folder} is a run that has not finished, at step {step:,}",
                "to finish it, add --resume to its command",
            )
        return Model(graph, weights, step, record, self.weights_path.absolute(), traces)

    def completed(self, checkpoint: Checkpoint, graph: Graph, path: Path) -> Checkpoint:
        """The checkpoints of a run that trains an adapter only name the base model that has the other variables."""
        if not (named := record_of(checkpoint).get("base")) or not graph.document.weights:
            return checkpoint
        from tfl.engine.model.adapting import with_base
        from tfl.engine.model.training_folder import folder_of_run
        from tfl.graphio.importers.published.adapters import Base

        is_at_hand = self.published and not self.options.restore
        files = self if is_at_hand else ModelFiles(str(Base.recorded(named).find(folder_of_run(path))), ModelOptions())
        assert files.checkpoint
        return with_base(checkpoint, graph, files.checkpoint)
