"""`tfl cache`."""

from __future__ import annotations

import click

from tfl.cli.options import shared_options
from tfl.cli.output.terminal import print_json, print_table, printable
from tfl.devices.cache.store import cache_folder, entries, evict, size_limit
from tfl.graphio.diagnostics import byte_size


@click.command("cache")
@click.option("--clear", is_flag=True, help="Delete every entry first.")
@shared_options()
def cache_command(clear: bool, as_json: bool) -> None:
    """Show the cache of graphs and compiled kernels, or clear it.

    \b
    Example:
      tfl cache --clear
    """
    limit = size_limit()
    if clear:
        evict(0)
    found = [entry for entry in entries() if entry.kind != "tally"]
    sizes = {kind: [e.nbytes for e in found if e.kind == kind] for kind in sorted({entry.kind for entry in found})}
    total = sum(entry.nbytes for entry in found)
    if as_json:
        kinds = {kind: {"entries": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        print_json(
            {"folder": str(cache_folder()), "entries": len(found), "bytes": total, "limit_bytes": limit, "kinds": kinds}
        )
        return
    print(printable(f"{cache_folder()} holds {byte_size(total)}, and may hold {byte_size(limit)}"))
    if found:
        print()
        rows = [[kind, f"{len(each):,}", byte_size(sum(each))] for kind, each in sizes.items()]
        print_table(["kind", "entries", "size"], rows, (1, 2))
