"""`tfl bench`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from tfl.cli.cluster.ranks import current_world
from tfl.cli.command_context import Shared
from tfl.cli.exit_codes import CHECK_FAILED
from tfl.cli.options import GRAPH, PATH, RESTORING, SESSION, on_workers, shared_options
from tfl.cli.output.terminal import fitted, note, print_json, print_table, terminal_width, warn
from tfl.devices.discovery import compiling_devices, unusable_gpus
from tfl.engine.runtime.session import Session
from tfl.engine.tools.benchmark import Benchmark
from tfl.engine.tools.peaks import measure_peaks
from tfl.engine.training.generated_steps import generated_step
from tfl.graphio.diagnostics import TflError, byte_size, counted, listed
from tfl.graphio.files import read_bytes
from tfl.graphio.syntax.train_section import require_training_precision
from tfl.graphio.text import decode_text

_EXPECTED_STEPS = 10_000  # What `auto` is told, so that it picks the faster device.
_ATTEMPTS = 4  # Noise only ever adds time, so a device fails its baseline only if every attempt does.
_PROFILE_ROWS = 25
_LEAST_SECONDS_FOR_PEAKS = 1  # Whoever asks for less wants a quick answer, and measuring them takes about that long.


@click.command("bench")
@click.argument("file", metavar="MODEL")
@click.option(
    "--device", "devices", metavar="D", multiple=True, envvar="TFL_DEVICE", help="Repeatable. Default: every device."
)
@click.option("--train", is_flag=True, help="Time the training step.")
@click.option(
    "--seconds",
    metavar="S",
    type=click.FloatRange(0, 1e6),
    default=2.0,
    show_default=True,
    help="How long to time each device.",
)
@click.option("--tune", is_flag=True, help="First search for faster kernel schedules, and cache the winners.")
@click.option("--profile", is_flag=True, help="List the kernels by time, with their nodes.")
@click.option(
    "--baseline", metavar="OLD.json", type=PATH, help="Exit 3 if a device is slower than in this earlier --json output."
)
@click.option(
    "--tolerance",
    metavar="PERCENT",
    type=click.FloatRange(min=0),
    default=10.0,
    show_default=True,
    help="How much slower is allowed.",
)
@shared_options("devices", "feed", "fetch", *GRAPH, "dim", *RESTORING, "training", "quantize", *SESSION)
@on_workers
def bench_command(
    file: str,
    devices: tuple[str, ...],
    train: bool,
    seconds: float,
    tune: bool,
    profile: bool,
    baseline: Path | None,
    tolerance: float,
    **options: Any,
) -> int:
    """Time a step on each device, from host inputs to host results.

    \b
    Example:
      tfl bench model.yaml --train --device cpu --profile
    """
    shared = Shared(**options)
    model, before = shared.files(file).open(), _read_baseline(baseline) if baseline else {}
    feeds, fetches = shared.feed_values(model), None if train else shared.fetched(model.graph)
    results: list[dict[str, Any]] = []
    world, section = current_world(), model.graph.document.train
    precision = shared.precision or (section.precision if train and section else None)
    if train:
        require_training_precision(precision)
    if tune and (world.size > 1 or shared.device_list):
        raise click.UsageError("--tune works on one device at a time, so it cannot have --devices or several workers")
    for device in ["numpy"] if shared.device_list else devices or world.broadcast(("numpy", *compiling_devices())):
        session = shared.start(model, device, shares_batches=train, precision=precision, expected_steps=_EXPECTED_STEPS)
        benchmark = Benchmark(session, generated_step(session, fetches, feeds, shared.dims, shared.training), world)
        if tune:
            note(f"{device}: tuning found faster schedules for {counted(benchmark.tune(seconds), 'kernel')}")
        result = benchmark.measure(seconds)
        if precision not in (None, result["precision"]):
            note(f"{result['device']} is no quicker in {precision}, so it computes in float32")
        old, old_hardware = before.get(result["device"], (0, None))
        if old:
            for _ in range(_ATTEMPTS - 1):
                if world.broadcast(result["median_ms"] > old * (1 + tolerance / 100)):
                    result = min(result, benchmark.measure(seconds), key=lambda measured: measured["median_ms"])
            result |= {"baseline_ms": old, "change_percent": 100 * (result["median_ms"] / old - 1)}
            result["baseline_description"] = old_hardware
            if old_hardware not in (None, result["description"]):
                note(f"{result['device']} was {old_hardware} in the baseline, and is {result['description']} here")
        if seconds >= _LEAST_SECONDS_FOR_PEAKS and world.size == 1 and not shared.device_list:
            result |= _shares_of_peaks(result, session, seconds / 10)
        results.append(result | ({"profile": benchmark.profile(seconds / 2)} if profile else {}))
    unusable = unusable_gpus()
    if shared.as_json:
        print_json({"results": results, "unusable_gpus": [gpu._asdict() for gpu in unusable]})
    else:
        _print_results(results)
    for gpu in unusable:
        warn(gpu.warning)
    if baseline and not any("baseline_ms" in result for result in results):
        raise TflError(f"{baseline} has times for {listed(before)}, and none of them was measured here", code="data")
    slower = [result for result in results if result.get("change_percent", 0) > tolerance]
    for result in slower:
        note(
            f"{result['device']} is {result['change_percent']:.0f}% slower "
            f"than its baseline of {result['baseline_ms']:.3f} ms"
        )
    return CHECK_FAILED if slower else 0


def _shares_of_peaks(result: dict[str, Any], session: Session, seconds: float) -> dict[str, float]:
    try:
        peaks = measure_peaks(session.device or session.devices.host, session.devices, seconds)
    except TflError as error:
        if error.first.code != "memory":
            raise
        return {}
    return {
        "peak_gflops": peaks.gflops,
        "peak_gb_per_s": peaks.gb_per_s,
        "compute_share": result["gflops"] / peaks.gflops,
        "bandwidth_share": result["gb_per_s"] / peaks.gb_per_s,
    }


def _read_baseline(path: Path) -> dict[str, tuple[float, str | None]]:
    """Each device's time, and its hardware, which earlier releases did not record."""
    try:
        results = json.loads(decode_text(read_bytes(path), str(path)))["results"]
        return {str(r["device"]): (float(r["median_ms"]), r.get("description")) for r in results}
    except (ValueError, KeyError, TypeError):
        raise TflError(f"{path} is not the output of tfl bench --json", code="data") from None


def _print_results(results: list[dict[str, Any]]) -> None:
    rows = [
        [
            r["device"],
            *(f"{r[key]:,.3f}" for key in ("median_ms", "min_ms", "p90_ms")),
            *(f"{r[key]:,.0f}" for key in ("first_ms", "kernels", "launches", "host_ops")),
            byte_size(r["peak_bytes"]),
            f"{r['gflops']:,.1f}",
        ]
        for r in results
    ]
    print_table(
        ["device", "median_ms", "min_ms", "p90_ms", "first_ms", "kernels", "launches", "host_ops", "peak", "GFLOP/s"],
        rows,
        range(1, 10),
    )
    for r in results:
        print(f"{r['device']} is {r['description']}; kind: {r['kind']}")
    print("peak is all that the device holds: inputs, results in use at once, and weights with their packed copies")
    for r in (r for r in results if "peak_gflops" in r):
        print(
            f"{r['device']} reaches {r['compute_share']:.0%} of the {r['peak_gflops']:,.0f} GFLOP/s of its large "
            f"products, and {r['bandwidth_share']:.0%} of the {r['peak_gb_per_s']:,.0f} GB/s of its memory"
        )
    for result in results:
        if result.get("profile"):
            _print_profile(result["device"], result["profile"])


def _print_profile(device: str, kernels: list[dict[str, Any]]) -> None:
    total, shown = sum(kernel["ms"] for kernel in kernels) or 1, kernels[:_PROFILE_ROWS]
    header = [f"kernel on {device}", "ms", "share", "runs", "GFLOP/s", "line"]
    rows = [
        [
            k["kernel"],
            f"{k['ms']:.3f}",
            f"{k['ms'] / total:.0%}",
            str(k["launches"]),
            f"{k['gflops']:.0f}" * (k["gflops"] > 0.5),
            "".join(Path(line).name for line in k["lines"][:1]),
        ]
        for k in shown
    ]
    count = len(header) if any(row[-1] for row in rows) else -1
    header, *rows = (row[:count] for row in (header, *rows))
    room = terminal_width() - sum(max(map(len, column)) + 2 for column in zip(header, *rows, strict=True))
    print()
    print_table(
        [*header, "nodes"], [[*row, fitted(k["nodes"], room)] for row, k in zip(rows, shown, strict=True)], range(1, 5)
    )
    if rest := kernels[_PROFILE_ROWS:]:
        print(f"and {len(rest)} more, which take {sum(kernel['ms'] for kernel in rest):.3f} ms")
