"""`tfl devices`."""

from __future__ import annotations

from typing import Any

import click

from tfl.cli.options import shared_options
from tfl.cli.output.terminal import print_json, print_table
from tfl.devices.discovery import describe_devices
from tfl.graphio.diagnostics import byte_size


@click.command("devices")
@shared_options()
def devices_command(as_json: bool) -> None:
    """List the devices here, and say why any GPU is unusable.

    \b
    Example:
      tfl devices --json
    """
    report: dict[str, Any] = describe_devices()
    if as_json:
        print_json(report)
        return
    rows = [
        [
            d["name"],
            d["kind"],
            str(d["units"]),
            byte_size(d["memory_bytes"]),
            d["description"] + (f"; unusable: {d['problem']}" if d["problem"] else ""),
        ]
        for d in report["devices"]
    ]
    print_table(["device", "kind", "units", "memory", "description"], rows, (2, 3))
    if report["help"]:
        print(f"\n{report['problem']}\nhelp: {report['help']}")
    for gpu in report["unusable_gpus"]:
        print(f"\n{gpu['gpu']} is present, but unusable: {gpu['problem']}\nhelp: {gpu['help']}")
