"""`tfl serve`."""

from __future__ import annotations

import gc
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tfl.cli.command_context import Shared, task_options
from tfl.cli.options import GRAPH, POSITIVE, RESTORING, SESSION, TASKS, shared_options
from tfl.cli.output.terminal import print_diagnostics, print_json
from tfl.graphio.diagnostics import Notice, recording_notices
from tfl.graphio.extras import needing_extra

if TYPE_CHECKING:
    from tfl.cli.serving.rounds import Served
    from tfl.graphio.input_watch import InputWatch

_NAME = re.compile(r"[\w.@+-]+", re.ASCII)


@click.command("serve")
@click.argument("file", metavar="MODEL")
@click.option("--name", metavar="NAME", help="The model's name in requests. Default: that of its file or folder.")
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen.")
@click.option(
    "--port", default=8501, show_default=True, metavar="N", type=click.IntRange(0, 65535), help="0 takes any free one."
)
@click.option("--api-key", envvar="TFL_API_KEY", metavar="KEY", help="What clients must send. Safer: set TFL_API_KEY.")
@click.option("--allow-anyone", is_flag=True, help="Listen beyond this machine without a key.")
@click.option(
    "--allow-host", "hosts", metavar="NAME", multiple=True, help="Take this Host header too, as a proxy sends it."
)
@click.option("--max-body", default=16, show_default=True, metavar="MIB", type=POSITIVE, help="The largest request.")
@click.option(
    "--max-queue", default=256, show_default=True, metavar="N", type=POSITIVE, help="The most requests in hand."
)
@shared_options("keep", "batch-size", *TASKS, *RESTORING, "fetch", "feed", "device", *GRAPH, "quantize", *SESSION)
def serve_command(
    file: str,
    name: str | None,
    host: str,
    port: int,
    api_key: str | None,
    allow_anyone: bool,
    hosts: tuple[str, ...],
    max_body: int,
    max_queue: int,
    keep: tuple[str, ...],
    batch_size: int | None,
    **options: Any,
) -> None:
    """Answer HTTP requests, as TensorFlow Serving and OpenAI do.

    \b
    Example:
      tfl serve runs/table --port 8501
      curl localhost:8501/v1/models/table/metadata
    """
    with needing_extra("tfl serve", "serve"):
        import asyncio

        from tfl.cli.serving.deployment import Deployment, ready_to_serve
        from tfl.cli.serving.guards import Access, is_loopback
        from tfl.cli.serving.metrics import Metrics
        from tfl.cli.serving.server import Server

    of_task, shared, metrics = task_options(options), Shared(**options), Metrics()
    if not is_loopback(host) and not (api_key or allow_anyone):
        raise click.UsageError(f"other machines can reach {host!r}, so set TFL_API_KEY, or pass --allow-anyone")
    if name is not None and not _NAME.fullmatch(name):
        raise click.BadParameter("use letters, digits, and . @ + - _", param_hint="--name")
    name = name or _usual_name(file)

    def load(watch: InputWatch) -> Served:
        with recording_notices() as notices:
            prediction = shared.prediction(file, keep, batch_size, of_task)
        print_diagnostics(notices)
        return ready_to_serve(prediction, watch, metrics.compilations.inc)

    def announce(url: str) -> None:
        print_json({"name": name, "url": url}) if shared.as_json else print(f"serving {name} at {url}", flush=True)

    watched = [path for path in (Path(file), shared.restore) if path and path.exists()]
    access = Access(api_key, [one.lower() for one in hosts] if hosts or is_loopback(host) else None)
    server = Server(Deployment(name, file, load, watched), metrics, access, max_body * 2**20, max_queue, shared.verbose)
    gc.set_threshold(5000)  # Commands collect seldom, and a server would pile up what failed requests leave.
    with warnings.catch_warnings(action="ignore", category=Notice):  # They quote requests, and go into the answers.
        asyncio.run(server.run(host, port, announce))


def _usual_name(file: str) -> str:
    path = Path(file.partition("@")[0].removeprefix("hf:")) if file.startswith("hf:") else Path(file).absolute()
    return "-".join(_NAME.findall(path.stem if path.is_file() else path.name)) or "model"
