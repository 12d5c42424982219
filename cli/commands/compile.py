"""`tfl compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from tfl.cli.command_context import Shared, warn_of_random_weights
from tfl.cli.options import GRAPH, PATH, RESTORING, shared_options
from tfl.cli.output.terminal import note, print_json
from tfl.devices.compiler.target import CACHE_LINE
from tfl.devices.cpu.vector_units import c_target, unit_named
from tfl.devices.host.cores import thread_count
from tfl.devices.standalone.model_source import CModel, c_model
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.program.open_sizes import is_open
from tfl.engine.runtime.feeds import feed_target
from tfl.engine.tools.lone_step import lone_step
from tfl.graphio.diagnostics import listed
from tfl.graphio.writer import atomic_file, in_the_way, require_writable, together, write_text


@click.command("compile")
@click.argument("file", metavar="MODEL")
@click.option("-o", "--output", metavar="FILE.c", type=PATH, required=True, help="The header goes beside it.")
@click.option("--main", "with_main", is_flag=True, help="Add a program, run as ./model IN.npy... OUT.npy...")
@click.option("--input", "further", metavar="NAME", multiple=True, help="Make this node an input too. Repeatable.")
@shared_options(
    "target",
    "threads",
    "feed",
    "fetch",
    *GRAPH,
    "dim",
    *RESTORING,
    "training",
    "quantize",
    "precision",
    "seed",
    "no-optimize",
)
def compile_command(
    file: str, output: Path, with_main: bool, further: tuple[str, ...], target: str, **options: Any
) -> None:
    """Write a model as C that needs only libc, libm and pthreads.

    The inputs are the placeholders that have no default and no --feed. Large weights go in a file beside the source.

    \b
    Example:
      tfl compile runs/model -o model.c --main
    """
    shared = Shared(**options)
    if output.suffix != ".c":
        raise click.BadParameter("it must end in .c", param_hint="-o")
    unit, source = unit_named(target), shared.files(file).open()
    graph, session = source.graph, shared.start(source, "numpy")
    graph.has_strings = False
    fixed, fetches = session.conformed(shared.feed_values(source)), shared.fetched(graph)
    require_writable(output)
    inputs = [feed_target(graph, name, "--input") for name in further]
    step = lone_step(session, fetches, fixed, inputs, shared.dims, shared.training)
    machine = c_target(target, thread_count(), shared.precision or "float32")
    model = c_model(step, output.stem, machine, source.recipe, with_main)
    warn_of_random_weights(source, fetches)
    _report(model, _write(model, output), unit, shared.as_json)


@together()
def _write(model: CModel, output: Path) -> dict[str, str]:
    files = {"source": output, "header": output.with_suffix(".h")}
    if model.weights.need_a_file:
        files["weights"] = output.with_suffix(".weights")
    for role, path in files.items() if not output.exists() else ():
        if path.is_file() and not _was_compiled(role, path.read_bytes()):
            raise in_the_way(path)
    if model.weights.need_a_file:
        with atomic_file(files["weights"]) as stream:
            stream.writelines(model.weights.chunks())
    write_text(files["header"], model.header)
    write_text(files["source"], model.source)
    return {role: str(path) for role, path in files.items()}


def _was_compiled(role: str, content: bytes) -> bool:
    """A file of weights ends in a line of zeros."""
    return content.endswith(bytes(CACHE_LINE)) if role == "weights" else b"compiled by tfl" in content


def _report(model: CModel, files: dict[str, str], unit: str, as_json: bool) -> None:
    roles = {"input": model.interface.inputs, "output": model.interface.outputs}

    def axis(size: int) -> int | str:
        return model.interface.size_text(size) if is_open(size) else size

    if as_json:
        tensors = {
            f"{role}s": [
                {"name": name, "dtype": dtype_name(x.dtype), "shape": list(map(axis, x.shape))}
                for name, x in named.items()
            ]
            for role, named in roles.items()
        }
        print_json({"weights": None, **files, "target": unit, **tensors, "sizes": model.sizes})
        return
    note(f"wrote {listed(files.values())}, for the vector unit {unit}")
    for role, named in roles.items():
        for name, tensor in named.items():
            note(f"  {role} {name}: {dtype_name(tensor.dtype)} [{model.interface.shape_text(tensor)}]")
    if model.sizes:
        note(f"  it needs {model.sizes}")
