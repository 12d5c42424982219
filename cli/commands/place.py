"""`tfl place`."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Container
from pathlib import Path
from typing import Any

import click

from tfl.cli.command_context import Shared
from tfl.cli.options import GRAPH, PATH, POSITIVE, check_graph_output, shared_options
from tfl.cli.output.graph_file import GraphOutput
from tfl.cli.output.terminal import note, print_json, print_table, printable
from tfl.devices.cluster.topology import cluster_topology, every_device, open_topology
from tfl.devices.discovery import Machine
from tfl.engine.graph.nodes import Graph, Node, is_automatic
from tfl.engine.graph.objective import build_objective
from tfl.engine.model.model import Model
from tfl.engine.optimizer.passes import Setting, optimize
from tfl.engine.placement.crossings import Wiring, choices_by_node, gradient_crossings, set_devices
from tfl.engine.placement.measurements import measure_site
from tfl.engine.placement.placer import Placer
from tfl.engine.runtime.lowering.step_program import Mode, lower
from tfl.engine.runtime.session import HostOnly, Session
from tfl.engine.runtime.simplified_step import simplified
from tfl.engine.tools.synthetic_inputs import blank_inputs, dimension_sizes
from tfl.engine.training.generated_steps import generated_step
from tfl.engine.training.steps import training_mode
from tfl.graphio.diagnostics import TflError, byte_size, counted, listed
from tfl.graphio.syntax.cluster_file import read_cluster

_HEAVY_ROWS = 12


@click.command("place")
@click.argument("file")
@click.option("--cluster", metavar="FILE", type=PATH, help="Place on the devices that this file describes.")
@click.option("--workers", "count", metavar="N", type=POSITIVE, default=1, help="Place on N workers like this one.")
@click.option("-o", "--output", metavar="OUT", help="Write the graph with devices, send and recv, as .yaml or .json.")
@click.option("--train", is_flag=True, help="Place the training step.")
@click.option("--measure", is_flag=True, help="Time the step on each device, in place of estimating.")
@click.option("--all", "lists_all", is_flag=True, help="List every node, and not only the heaviest.")
@shared_options("devices", "feed", "fetch", *GRAPH, "dim", "training", "precision")
def place_command(
    file: str,
    cluster: Path | None,
    count: int,
    output: str | None,
    train: bool,
    measure: bool,
    lists_all: bool,
    **options: Any,
) -> None:
    """Choose a device for each node, and say why.

    \b
    Example:
      tfl place model.yaml --devices numpy,opencl:0 -o placed.yaml
    """
    shared = Shared(**options)
    if cluster and (shared.device_list or measure or count > 1):
        raise click.UsageError(
            "--cluster says what the devices are, so it cannot have --devices, --workers or --measure"
        )
    check_graph_output(output)
    if (files := shared.files(file)).folder and output:
        raise click.UsageError(f"-o writes a graph without weights, so name the graph that {file} was trained from")
    model, machine = Model(files.graph()), Machine("numpy")
    graph = model.graph
    if cluster:
        topology = cluster_topology(read_cluster(cluster))
    else:
        topology = open_topology(
            shared.device_list or every_device(graph, count), machine, workers_are_like_this_one=True
        )
    placer, feeds = Placer(graph, topology), shared.feed_values(model)
    for site in placer.listed if measure else ():
        _measure(graph, placer, site, shared, feeds, train)
    _place_steps(Session(graph, machine), placer, shared, feeds, train)

    choices = choices_by_node(graph, placer)
    named = {name: choices[ref.node] for name, ref in graph.names.items() if ref.node in choices}
    set_devices(choices, placer)
    annotated = optimize(graph, [], Setting(HostOnly(machine.host), {}))
    crossings = [*Wiring(annotated.rewriter, placer).crossings.values(), *gradient_crossings(placer)]
    outcomes, names = [answer.outcome for _, answer in placer.placed], [str(site.name) for site in topology.sites]
    peaks = [max(outcome.peak_bytes[site] for outcome in outcomes) for site in range(len(names))]
    report = {
        "placement": {name: names[choice.site] for name, choice in named.items()},
        "transfers": [dict(zip(("tensor", "from", "to", "bytes"), crossing, strict=True)) for crossing in crossings],
        "predicted_ms": sum(outcome.seconds for outcome in outcomes) * 1e3,
        "peak_bytes": {names[site]: peak for site, peak in enumerate(peaks) if peak or site in placer.listed},
        "reasons": {name: choice.reason for name, choice in named.items()},
        "node_ms": _node_times(placer),
    }
    written = GraphOutput(annotated, output) if output else None
    if written and written.is_file:
        written.write()
    text = written.text if written else ""
    if shared.as_json:
        print_json(report | ({"graph": text} if output == "-" else {}))
    else:
        sys.stdout.write(text if output == "-" else "")
        with contextlib.redirect_stdout(sys.stderr if output == "-" else sys.stdout):
            _print_report(report, {*graph.top_level, *(name for name in named if not is_automatic(name))}, lists_all)


def _measure(graph: Graph, placer: Placer, site: int, shared: Shared, feeds: dict[str, Any], train: bool) -> None:
    name = placer.topology.sites[site].name
    machine = Machine(name.local, precision=shared.precision or "float32")
    session, fetches = (
        Session(graph, machine, quantize=shared.runtime().weight_format),
        None if train else shared.fetched(graph),
    )
    try:
        measure_site(placer, site, session, generated_step(session, fetches, feeds, shared.dims, shared.training))
    except TflError as error:
        if error.first.code != "memory":
            raise
        note(f"the step does not fit on {name} alone, so its costs there are estimated")


def _place_steps(session: Session, placer: Placer, shared: Shared, feeds: dict[str, Any], train: bool) -> None:
    graph = session.graph
    if train:
        objective = build_objective(graph, check_loss=False)
        steps, mode = [objective.fetches(index) for index in range(len(objective.phases))], training_mode(objective)
    else:
        steps = [[graph.require(name, "--fetch") for name in shared.fetched(graph)]]
        mode = Mode(shared.training, sizes=tuple(dimension_sizes(graph, shared.dims).items()))
    given = session.conformed(feeds)
    inputs = given | blank_inputs(graph, [ref for fetches in steps for ref in fetches], given, shared.dims)
    for fetches in steps:
        placer.place(simplified(*lower(graph, fetches, inputs, mode), optimize=True))


def _node_times(placer: Placer) -> dict[str, float]:
    """Milliseconds by named node, the longest first."""
    times: dict[str, float] = defaultdict(float)
    for workload, answer in placer.placed:
        by_site = {site: placer.task_seconds(workload, site) for site in set(answer.chosen)}
        for i, task in enumerate(workload.tasks):
            if isinstance(node := task.origin, Node):
                times[node.owner.removesuffix(".return")] += by_site[answer.chosen[task.group]][i] * 1e3
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def _print_report(report: dict[str, Any], own: Container[str], lists_all: bool) -> None:
    """`own` has the names that the file gives."""
    placement, times = report["placement"], report["node_ms"]
    names = [
        name
        for name in placement
        if name in own or placement[name] != placement.get(name.rpartition("/")[0], placement[name])
    ]
    counts = Counter(placement[name] for name in names)
    where = listed(f"{counted(count, 'node')} on {device}" for device, count in counts.most_common())
    moved = sum(way["bytes"] for way in report["transfers"])
    print(
        printable(
            f"all on {next(iter(counts))}" if len(counts) == 1 else f"{where}; {byte_size(moved)} cross between them"
        )
    )
    peaks = ", ".join(f"{byte_size(peak)} on {name}" for name, peak in report["peak_bytes"].items() if peak)
    print(f"predicted: {report['predicted_ms']:,.3f} ms a step, and at most {peaks}")
    print("memory counts the weights, the inputs, and the most results that are in use at once\n")
    names.sort(key=lambda name: -times.get(name, 0))
    shown, total = names if lists_all else names[:_HEAVY_ROWS], sum(times.values()) or 1
    rows = [[name, placement[name], f"{times.get(name, 0) / total:.0%}", report["reasons"][name]] for name in shown]
    is_one_reason = len({row[3] for row in rows}) == 1
    print_table(
        ["node", "device", "share", "why"][: 4 - is_one_reason], [row[: 4 - is_one_reason] for row in rows], [2]
    )
    if len(shown) < len(names):
        print(f"and {len(names) - len(shown):,} lighter ones, which --all lists")
    if is_one_reason:
        print(printable(f"why: {rows[0][3]}"))
    if report["transfers"]:
        print()
        rows = [[way["tensor"], way["from"], way["to"], byte_size(way["bytes"])] for way in report["transfers"]]
        print_table(["tensor", "from", "to", "size"], rows, [3])
