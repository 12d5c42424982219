"""The options that commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from tfl.cli.cluster.ranks import current_world
from tfl.devices.host.cores import MOST_THREADS, threads_set_to
from tfl.devices.plugins.loading import load_installed, load_plugin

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


def _set_threads(ctx: click.Context, parameter: click.Parameter, count: int | None) -> None:
    if count:
        ctx.with_resource(threads_set_to(count))


def pairs_option(flag: str, name: str, metavar: str, help: str) -> Callable[[_F], _F]:
    return click.option(flag, name, metavar=metavar, multiple=True, callback=_pairs, help=help)


OPTIONS: dict[str, Callable[[Any], Any]] = {
    "json": click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    "device": click.option(
        "--device", default="auto", envvar="TFL_DEVICE", metavar="D", help="auto, numpy, cpu, opencl or opencl:N."
    ),
    "devices": click.option(
        "--devices", "device_list", metavar="A,B", callback=_device_list, help="Place the nodes on these devices."
    ),
    "threads": click.option(
        "--threads",
        metavar="N",
        type=click.IntRange(1, MOST_THREADS),
        expose_value=False,
        callback=_set_threads,
        help="How many threads compute. Default: one for each core.",
    ),
    "target": click.option(
        "--target",
        type=click.Choice(["native", "avx512", "avx2", "sse2", "neon", "none"]),
        default="native",
        help="The vector unit to write C for. Default: this machine's.",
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
    "quantize": click.option(
        "--quantize",
        type=click.Choice(["int8", "int4", "bfloat16", "float16"]),
        help="Store the large weights that the step does not write in this format.",
    ),
    "precision": click.option(
        "--precision",
        type=click.Choice(["float32", "bfloat16", "int8"]),
        help="Let products round their operands to this, where the processor is quicker so. Default: float32.",
    ),
    "verbose": click.option(
        "-v", "--verbose", is_flag=True, help="Say which device runs the step, and what falls back to numpy."
    ),
    "data": pairs_option("--data", "data", "NAME=SOURCE", "A placeholder's data, in place of the file's."),
    "validation": pairs_option("--validation", "validation", "NAME=SOURCE", "A placeholder's held-out data."),
    "data-dir": click.option("--data-dir", metavar="DIR", type=PATH, help="Where relative sources are found."),
    "steps": click.option(
        "--steps", metavar="N", type=click.IntRange(min=0), help="Train up to step N, counted from the very start."
    ),
    "epochs": click.option("--epochs", metavar="N", type=POSITIVE, help="Train for N passes over the data."),
    "resume": click.option("--resume", is_flag=True, help="Go on from the newest sound checkpoint, if there is one."),
    "check-numerics": click.option(
        "--check-numerics", is_flag=True, help="Stop at the first node or gradient that makes a NaN or an infinity."
    ),
    "overwrite": click.option("--overwrite", is_flag=True, help="Replace what an earlier run left in the folder."),
    "keep": click.option("--keep", metavar="COLUMN", multiple=True, help="Copy a column to each row; '*' copies all."),
    "batch-size": click.option("--batch-size", metavar="N", type=POSITIVE, help="Examples in a step."),
    "max-tokens": click.option("--max-tokens", metavar="N", type=POSITIVE, help="The most tokens of an answer."),
    "temperature": click.option(
        "--temperature",
        metavar="X",
        type=click.FloatRange(min=0),
        help="Draw tokens; 0 takes the likeliest.",
    ),
    "top-k": click.option(
        "--top-k", metavar="N", type=click.IntRange(min=0), help="Draw from the N likeliest tokens; 0 is all."
    ),
    "top-p": click.option(
        "--top-p", metavar="X", type=click.FloatRange(0, 1), help="Draw from the likeliest tokens that add up to X."
    ),
    "stop": click.option("--stop", metavar="TEXT", multiple=True, help="End an answer before this text."),
    "schema": click.option("--schema", metavar="FILE", type=PATH, help="Hold each answer to this JSON Schema."),
    "system": click.option("--system", metavar="TEXT", help="The system message of a conversation that has none."),
    "raw": click.option(
        "--no-template", "raw", is_flag=True, help="Take texts as they are, without the chat template."
    ),
    "beams": click.option(
        "--beams", metavar="N", type=POSITIVE, help="Beams in the search for an answer. Default: the model's."
    ),
    "task": click.option(
        "--task", metavar="NAME", help="One of the model's own, such as summarization, or Whisper's translate."
    ),
    "language": click.option("--language", metavar="CODE", help="The language that is spoken. Default: detect it."),
}
GENERATING = ("max-tokens", "temperature", "top-k", "top-p", "stop", "schema", "system")
TASKS = (*GENERATING, "raw", "beams", "task", "language")
GRAPH = ("set", "root")
RESTORING = ("restore", "restore-skip")
SESSION = ("precision", "threads", "seed", "no-optimize", "verbose")
DATA = ("data", "validation", "data-dir")


def on_workers(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the option `--workers`."""

    @click.option("--workers", metavar="N", type=click.IntRange(1, 4096), help="Start N MPI ranks on this machine.")
    @functools.wraps(command)
    def run(workers: int | None, **options: Any) -> Any:
        size = current_world().size
        if workers in (None, size):
            return command(**options)
        if size > 1:
            raise click.UsageError(f"--workers is {workers}, and this was started as {size} ranks; leave it out")
        from tfl.cli.cluster.launcher import launch

        return launch(workers or 1, click.get_current_context().obj)

    return run


def check_graph_output(output: str | None, suffixes: Sequence[str] = (".yaml", ".json")) -> None:
    from tfl.graphio.writer import require_writable

    if output not in (None, "-") and Path(output or "").suffix.lower() not in (*suffixes, ".yml"):
        raise click.BadParameter(f"it must end in {' or '.join(suffixes)}", param_hint="-o")
    require_writable(output)


def shared_options(*names: str) -> Callable[[_F], _F]:
    def decorate(function: _F) -> _F:
        for name in reversed([*names, "plugin", "json"]):
            function = OPTIONS[name](function)
        return function

    return decorate
