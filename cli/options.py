"""The options that commands share, and what they open."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from tfl.cli.plugins import load_installed, load_plugin
from tfl.cli.ranks import current_world
from tfl.cli.rendering import note, warn
from tfl.engine.program.world import ALONE, World
from tfl.graphio.diagnostics import listed

if TYPE_CHECKING:
    from tfl.engine.graph.nodes import Graph
    from tfl.engine.runtime.partition import Plan
    from tfl.engine.runtime.session import Session
    from tfl.graphio.checkpoint import Checkpoint
    from tfl.graphio.document import Document
    from tfl.graphio.train_section import Source

_F = TypeVar("_F", bound=Callable[..., Any])
POSITIVE = click.IntRange(min=1)
PATH = click.Path(path_type=Path)


def _pairs(ctx: click.Context, parameter: click.Parameter, values: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for value in values:
        name, equals, text = value.partition("=")
        if not equals or not name.strip():
            raise click.BadParameter(f"write it as {parameter.metavar}, not {value}")
        if name.strip() in pairs:
            raise click.BadParameter(f"{name} is given twice")
        pairs[name.strip()] = text
    return pairs


def _sizes(ctx: click.Context, parameter: click.Parameter, values: Iterable[str]) -> dict[str, int]:
    return {name: click.IntRange(min=0)(text, parameter, ctx) for name, text in _pairs(ctx, parameter, values).items()}


def _device_list(ctx: click.Context, parameter: click.Parameter, text: str | None) -> list[str]:
    names = [name.strip() for name in (text or "").split(",") if name.strip()]
    if text is not None and not names:
        raise click.BadParameter("name at least one device")
    return names


def _load_plugins(ctx: click.Context, parameter: click.Parameter, names: Sequence[str]) -> None:
    if not ctx.resilient_parsing:
        load_installed()
        for name in names:
            load_plugin(name)
        ctx.meta["plugins"] = names


def pairs_option(flag: str, name: str, metavar: str, help: str) -> Callable[[_F], _F]:
    return click.option(flag, name, metavar=metavar, multiple=True, callback=_pairs, help=help)


OPTIONS: dict[str, Callable[[Any], Any]] = {
    "json": click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    "device": click.option(
        "--device", default="auto", envvar="TFL_DEVICE", metavar="D", help="auto, numpy, opencl or opencl:N."
    ),
    "devices": click.option(
        "--devices", "device_list", metavar="A,B", callback=_device_list, help="Place the nodes on these devices."
    ),
    "plugin": click.option(
        "--plugin",
        metavar="MODULE",
        multiple=True,
        expose_value=False,
        callback=_load_plugins,
        help="Load ops, kernels or devices from a module or .py file.",
    ),
    "feed": click.option(
        "--feed",
        "feeds",
        metavar="NAME=VALUE",
        multiple=True,
        help="Replace a tensor by a literal, @SOURCE or @-. With a file in place of NAME=VALUE, feed all its entries.",
    ),
    "fetch": click.option(
        "--fetch", "fetches", metavar="NAME", multiple=True, help="What to compute. Default: the graph's outputs."
    ),
    "set": pairs_option("--set", "replacements", "NODE=EXPRESSION", "Replace a top-level node before blocks expand."),
    "root": click.option(
        "--root", "roots", metavar="DIR", type=PATH, multiple=True, help="Let load and include read below DIR too."
    ),
    "dim": click.option(
        "--dim", "dims", metavar="NAME=N", multiple=True, callback=_sizes, help="Size a named dimension."
    ),
    "restore": click.option(
        "--restore",
        metavar="PATH",
        type=PATH,
        help="Take variables from a checkpoint, a tensor file or a training folder.",
    ),
    "restore-skip": click.option(
        "--restore-skip", metavar="PATTERN", multiple=True, help="Start the variables that match afresh."
    ),
    "seed": click.option("--seed", metavar="N", type=click.IntRange(0, 2**63 - 1), help="Override the file's seed."),
    "training": click.option("--training", is_flag=True, help="Make training() true."),
    "no-optimize": click.option("--no-optimize", is_flag=True, help="Run the graph as written."),
    "verbose": click.option(
        "-v", "--verbose", is_flag=True, help="Say which device runs the step, and what falls back to numpy."
    ),
    "data": pairs_option("--data", "data", "NAME=SOURCE", "A placeholder's data, in place of the file's."),
    "validation": pairs_option("--validation", "validation", "NAME=SOURCE", "A placeholder's held-out data."),
    "data-dir": click.option("--data-dir", metavar="DIR", type=PATH, help="Where relative sources are found."),
}
GRAPH = ("set", "root")
RESTORING = ("restore", "restore-skip")
SESSION = ("seed", "no-optimize", "verbose")
DATA = ("data", "validation", "data-dir")


def check_graph_output(output: str | None, suffixes: Sequence[str] = (".yaml", ".json")) -> None:
    from tfl.graphio.files import require_writable

    if output not in (None, "-") and Path(output or "").suffix.lower() not in (*suffixes, ".yml"):
        raise click.BadParameter(f"it must end in {' or '.join(suffixes)}", param_hint="-o")
    require_writable(output)


def shared_options(*names: str) -> Callable[[_F], _F]:
    def decorate(function: _F) -> _F:
        for name in reversed([*names, "plugin", "json"]):
            function = OPTIONS[name](function)
        return function

    return decorate


@dataclass
class Shared:
    """The shared options' values. Those that a command lacks keep these defaults."""

    as_json: bool = False
    device: str = "auto"
    device_list: Sequence[str] = ()
    feeds: Sequence[str] = ()
    fetches: Sequence[str] = ()
    replacements: dict[str, str] = field(default_factory=dict)
    roots: Sequence[Path] = ()
    dims: dict[str, int] = field(default_factory=dict)
    restore: Path | None = None
    restore_skip: Sequence[str] = ()
    seed: int | None = None
    training: bool = False
    no_optimize: bool = False
    verbose: bool = False
    data: dict[str, str] = field(default_factory=dict)
    validation: dict[str, str] = field(default_factory=dict)
    data_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.restore_skip and self.restore is None:
            raise click.UsageError("--restore-skip needs --restore")
        context = click.get_current_context(silent=True)
        sources = [context.get_parameter_source(name) for name in ("device", "devices")] if context else []
        if self.device_list and click.core.ParameterSource.COMMANDLINE in sources:
            raise click.UsageError("give --device or --devices, not both")

    def document(self, file: str) -> Document:
        from tfl.graphio.document import read_document

        document = read_document(file, self.roots)
        for name, text in self.replacements.items():
            document.replace_node(name, text)
        return document

    def graph(self, file: str) -> Graph:
        from tfl.engine.graph.build import build_graph

        return build_graph(self.document(file))

    def fetched(self, graph: Graph) -> list[str]:
        from tfl.graphio.diagnostics import TflError

        if names := list(dict.fromkeys(self.fetches)) or graph.outputs:
            return names
        raise TflError(
            f"{graph.document.source.path} has nothing to compute",
            help="add nodes, or pass --fetch NAME",
            code="format",
        )

    def checkpoint(self) -> Checkpoint | None:
        if self.restore is None:
            return None
        from tfl.engine.runtime.restoring import open_checkpoint

        return open_checkpoint(self.restore, warn)

    def replicas(self, graph: Graph) -> World:
        """The ranks that share each batch: all, unless a device's name has a worker, which splits the graph instead."""
        names = {*self.device_list, *(node.device or "" for node in graph.nodes)}
        return ALONE if any(name.lower().startswith("worker:") for name in names) else current_world()

    def session(
        self, graph: Graph, checkpoint: Checkpoint | None, device: str | None = None, replicas: World = ALONE
    ) -> Session:
        from tfl.devices.discovery import Machine
        from tfl.engine.runtime.session import Session

        world = current_world() if replicas.size == 1 else ALONE
        machine = Machine("numpy" if self.device_list else device or self.device, world, replicas)
        session = Session(graph, machine, self.seed, not self.no_optimize)
        if self.device_list:
            from tfl.devices.topology import open_topology
            from tfl.engine.placement.placer import Placer

            session.placer = placer = Placer(graph, open_topology(self.device_list, machine), world)
            session.device_of = placer.device_of
        if self.verbose:
            session.on_compile = _describe
        if checkpoint and self.restore:
            from tfl.engine.runtime.restoring import restored_variables

            session.variables |= restored_variables(graph, checkpoint, self.restore, self.restore_skip)
        return session

    def feed_values(self, graph: Graph, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """The files come first, so that NAME=VALUE can replace one of their entries."""
        if not self.feeds:
            return {}
        from tfl.engine.runtime.feeds import parse_feed
        from tfl.graphio.tensors import read_archive

        files = [text for text in self.feeds if "=" not in text or os.path.isfile(text)]
        for text in files:
            if text != "-" and "." not in text and not os.path.exists(text):
                raise click.BadParameter(f"write it as NAME=VALUE or name a file, not {text}", param_hint="--feed")
        values = {name: archive.get(name) for archive in map(read_archive, files) for name in archive.entries}
        classes = checkpoint.state.get("classes", {}) if checkpoint else {}
        pairs = [text.split("=", 1) for text in self.feeds if text not in files]
        return values | {
            name.strip(): parse_feed(graph, name.strip(), text, classes.get(name.strip(), {})) for name, text in pairs
        }

    def sources(self, key: str) -> dict[str, Source]:
        from tfl.graphio.sources import parse_source

        return {
            name: parse_source(text.removeprefix("@"), f"--{key} {name}") for name, text in getattr(self, key).items()
        }


def _describe(plan: Plan) -> None:
    kernels = sum(segment.executable.kernels for segment in plan.segments)
    names = listed(dict.fromkeys(segment.device.name for segment in plan.segments if segment.executable.kernels))
    note(f"running on {names or plan.device.name}: {len(plan.program.instrs)} instructions in {kernels} kernels")
    for origin, instr in {instr.origin: instr for instr in reversed(plan.fallbacks)}.items():
        op, device = getattr(getattr(origin, "op", None), "name", instr.prim), plan.placement[origin][1] or plan.device
        what, lacked = f"{origin.name} ({op})" if origin else op, op if instr.prim == "call" else instr.prim
        note(f"  {what} runs on numpy, since {device.name} lacks {lacked} in its types")
