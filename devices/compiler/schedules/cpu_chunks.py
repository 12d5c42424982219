"""The CPU schedule of a `map`: one kernel that runs all those of its body on chunk after chunk."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops.calls import Call
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.index import Var
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.schedules.cpu_maps import share
from tfl.devices.compiler.target import Kernel, Target
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.open_sizes import typical

_ITEMS_PER_CORE = 8


def chunk_kernel(control: Control[Call], kernels: Sequence[Kernel], target: Target) -> Kernel:
    """What the `kernels` pass to one another lies in the thread's scratch memory."""
    w, chunks = Writer(target), control.counter.size
    items = min(typical(chunks), _ITEMS_PER_CORE * target.units)
    made = dict.fromkeys(region for kernel in kernels for region in kernel.writes if region not in control.writes)
    own: dict[Region, Region] = {region: w.local_array(region.dtype, region.size) for region in made}
    scratch = w.local_array(FLOAT32, max(kernel.scratch_bytes for kernel in kernels) // FLOAT32.itemsize)
    w.written.update(control.writes)
    with share(w, chunks, w.work_item(items), items) as chunk:
        for i, kernel in enumerate(kernels):
            arguments = [w.pointer(own.get(region, region)) for region in kernel.regions]
            arguments += [w.index(chunk) if c is control.counter else w.counter(c) for c in kernel.counters]
            with w.loop(Var(kernel.groups)) as item:
                w.line(f"KERNEL_{i}({', '.join(arguments)}, {w.index(item)}, (char *){w.pointer(scratch)});")
    products = [kernel for kernel in kernels if kernel.flops]
    schedule = f"{'; '.join(kernel.schedule for kernel in products)}, in chunks"
    whole = w.finish("contraction", items, 1, chunks * sum(kernel.flops for kernel in products), schedule)
    parts = [kernel.source.replace("KERNEL", f"KERNEL_{i}") for i, kernel in enumerate(kernels)]
    whole.source = "\n".join([*parts, whole.source])
    whole.nodes = tuple(dict.fromkeys(node for kernel in kernels for node in kernel.nodes))
    return whole
