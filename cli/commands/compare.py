"""`tfl compare`."""

from __future__ import annotations

import os
from typing import Any

import click

from tfl.cli.command_context import Shared
from tfl.cli.exit_codes import CHECK_FAILED
from tfl.cli.options import GRAPH, RESTORING, SESSION, shared_options
from tfl.cli.output.terminal import print_diagnostics, print_json, printable
from tfl.devices.discovery import usable_cpu, usable_opencl
from tfl.engine.graph.nodes import error_at
from tfl.engine.model.model import Model
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session, on_this_worker
from tfl.engine.tools.comparison import Difference, Tolerance, first_difference, output_difference, telling_inputs
from tfl.engine.tools.synthetic_inputs import dimension_sizes
from tfl.graphio.diagnostics import Diagnostic


def in_one_process(shared: Shared, model: Model, device: str | None = None) -> Session:
    """For a step on made-up inputs."""
    model.graph.makes_up_classes = True
    return shared.start(model, device, device_of=on_this_worker)


def explained(difference: Difference, between: str) -> Diagnostic:
    return error_at(
        difference.node, f"{difference.name} differs {between}: {difference.description}", code="differs"
    ).first


@click.command("compare")
@click.argument("first", metavar="A")
@click.argument("second", metavar="[B]", required=False)
@click.option(
    "--device",
    "devices",
    metavar="D",
    multiple=True,
    help="Give two. Default for one graph: numpy and opencl, or cpu without a driver or with --precision.",
)
@click.option(
    "--rtol",
    type=click.FloatRange(min=0),
    help="The relative difference allowed. Default: 0.0001, or with --precision 0.05 of a node's largest value.",
)
@click.option(
    "--atol", type=click.FloatRange(min=0), default=1e-5, show_default=True, help="The absolute difference allowed."
)
@click.option("--outputs-only", is_flag=True, help="Judge only the outputs, by their values, whatever their types.")
@shared_options("feed", "fetch", *GRAPH, "dim", *RESTORING, "training", "quantize", *SESSION)
def compare_command(
    first: str,
    second: str | None,
    devices: tuple[str, ...],
    rtol: float | None,
    atol: float,
    outputs_only: bool,
    **options: Any,
) -> int:
    """Name the first node that two graphs or devices differ on.

    It runs two graphs, or one graph on two devices, on the same inputs.

    \b
    Example:
      tfl compare model.yaml small.yaml
    """
    shared = Shared(**options)
    is_narrow = shared.precision not in (None, "float32")
    # The error of a sum of rounded terms goes by the sizes of its terms, and not by its own.
    relative = (0.05 if is_narrow else 1e-4) if rtol is None else rtol
    tolerance = Tolerance(relative, atol, of_largest=is_narrow, floats_only=is_narrow)
    if len(devices) > 2 or (second is None and len(devices) == 1):
        raise click.UsageError("give two graphs, or one graph and two --device options")
    if devices or second:
        pair = list((devices or (os.environ.get("TFL_DEVICE", "auto"),)) * 2)[:2]
    else:
        pair = ["numpy", "cpu" if (is_narrow or not usable_opencl()) and usable_cpu() else "opencl"]
    model = shared.files(first).open()
    graph, other = model.graph, shared.files(second).open(may_ignore=True) if second else model  # B may be frozen.
    sessions = [in_one_process(shared, one, device) for one, device in zip((model, other), pair, strict=True)]
    outputs, mode = (
        shared.fetched(graph),
        Mode(shared.training, sizes=tuple(dimension_sizes(graph, shared.dims).items())),
    )
    fetches, given = (
        [graph.require(name, "--fetch") for name in outputs],
        sessions[0].conformed(shared.feed_values(model)),
    )
    feeds = {ref.name: value for ref, value in telling_inputs(sessions[0], fetches, given, shared.dims, mode).items()}
    find = output_difference if outputs_only else first_difference
    difference = find(sessions, outputs, feeds, mode, tolerance)
    between = f"between {first} and {second}" if second else f"between {pair[0]} and {pair[1]}"
    print_diagnostics([explained(difference, between)] if difference else [])
    if shared.as_json:
        print_json(
            {
                "ok": not difference,
                "node": difference and difference.name,
                "difference": difference and difference.description,
            }
        )
    else:
        print(
            printable(f"{difference.name} is the first node that differs" if difference else f"no difference {between}")
        )
    return CHECK_FAILED if difference else 0
