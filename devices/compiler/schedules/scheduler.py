"""Picks a schedule for each nest, writes its kernels, and moves the packing of fixed operands out of loops."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.index import Index
from tfl.devices.compiler.loops.nests import Control, Nest, Statement, all_statements
from tfl.devices.compiler.loops.signatures import Signature
from tfl.devices.compiler.schedules.contraction import Contraction
from tfl.devices.compiler.schedules.cpu_attention import attention_schedule
from tfl.devices.compiler.schedules.cpu_byte_products import ByteProductSchedule
from tfl.devices.compiler.schedules.cpu_contraction import ContractionSchedule
from tfl.devices.compiler.schedules.cpu_few_rows import FewRowsSchedule, has_few_rows
from tfl.devices.compiler.schedules.cpu_maps import MapSchedule
from tfl.devices.compiler.schedules.cpu_rounding import RoundingSchedule
from tfl.devices.compiler.schedules.cpu_tiles import Tiling, tilings
from tfl.devices.compiler.schedules.gpu import gpu_options
from tfl.devices.compiler.schedules.scan_scatter import schedule_cpu_sweep
from tfl.devices.compiler.target import Choose, Command, Kernel, Target


class Scheduler:
    def __init__(self, target: Target, steady: Collection[Region], choose: Choose | None) -> None:
        self.target, self.steady, self.choose = target, steady, choose
        self.setup: list[Command] = []  # To be run again only when a steady input changes.
        self._written: dict[Hashable, tuple[list[Any], list[Kernel]]] = {}

    def schedule(
        self,
        statements: Sequence[Statement],
        varying: Collection[Region] | None = None,
        before: list[Command] | None = None,
    ) -> list[Command]:
        """Inside a loop, `varying` is what the loop writes, and `before` is the list of commands that it will join."""
        commands: list[Command] = []
        for statement in statements:
            if isinstance(statement, Control):
                inner: list[Statement] = [statement, *all_statements(statement.bodies)]
                written = {region.buffer for part in inner for region in part.writes}
                outside = (varying, before) if statement.kind == "cond" else (written, commands)
                bodies = [self.schedule(body, *outside) for body in statement.bodies]
                commands.append(replace(statement, bodies=bodies))  # type: ignore[arg-type]
                continue
            b = statement.product.b if statement.product and statement.product.b.op == "load" else None
            is_fixed = b and statement.product and b.vars <= {*statement.axes, *statement.product.inner}
            home = commands
            if (
                b
                and is_fixed
                and (b.data in self.steady or b.data.data is not None)
                and not (b.index and b.index.is_open)
            ):
                home = self.setup
            elif b and is_fixed and before is not None and varying is not None and b.data.buffer not in varying:
                home = before
            *packing, kernel = self._kernels(statement, home is not commands)
            home += packing
            commands.append(kernel)
        return commands

    def _kernels(self, nest: Nest, b_is_fixed: bool) -> list[Kernel]:
        signature = Signature(nest)
        if (signature.key, b_is_fixed) not in self._written:
            self._written[signature.key, b_is_fixed] = (list(signature.parts), self._write(nest, b_is_fixed))
        parts, kernels = self._written[signature.key, b_is_fixed]
        own: dict[Any, Any] = {
            region: replace(region) for kernel in kernels if kernel.kind == "pack" for region in kernel.writes
        }
        own |= zip(parts, signature.parts, strict=True)

        def moved(things: Sequence[object]) -> list[Any]:
            return [thing if isinstance(thing, str) else own[thing] for thing in things]

        return [
            replace(
                kernel,
                nodes=tuple(nest.nodes),
                regions=moved(kernel.regions),
                writes=moved(kernel.writes),
                counters=moved(kernel.counters),
            )
            for kernel in kernels
        ]

    def _write(self, nest: Nest, b_is_fixed: bool) -> list[Kernel]:
        options = self._options(nest, b_is_fixed)
        kernels = options[0]()
        if self.choose and len(options) > 1:
            key = hashlib.sha256(kernels[-1].source.encode()).hexdigest()[:24]
            if 0 < (choice := self.choose(key)) < len(options):
                kernels = options[choice]()
            kernels[-1].tuning_key = key
        return kernels

    def _options(self, nest: Nest, b_is_fixed: bool) -> list[Callable[[], list[Kernel]]]:
        """The ways to write a nest, likeliest best first."""
        target = self.target
        if target.is_gpu:
            return gpu_options(nest, target)
        if nest.sweep:
            return [lambda: [schedule_cpu_sweep(nest, target)]]
        if nest.attention:
            return [partial(self._attention, nest)]
        if nest.rounds:
            return [partial(self._rounding, nest)]
        if nest.product is None:
            return [partial(self._cpu_map, nest)]
        c = Contraction(nest)
        if c.b.op == "codes":
            return [partial(self._byte_product, c)]
        if has_few_rows(c, target):
            return [partial(self._few_rows, c)]
        return [partial(self._cpu_contraction, c, tiling) for tiling in tilings(c, target, b_is_fixed)]

    def _cpu_map(self, nest: Nest) -> list[Kernel]:
        schedule = MapSchedule(nest, self.target)
        return [self._cpu_kernel(schedule.kind, schedule.write, schedule.items, nest, 0, str(schedule))]

    def _attention(self, nest: Nest) -> list[Kernel]:
        s = attention_schedule(nest, self.target)
        return [self._cpu_kernel("attention", s.write, s.items, nest, s.flops, str(s))]

    def _rounding(self, nest: Nest) -> list[Kernel]:
        s = RoundingSchedule(nest, self.target)
        return [self._cpu_kernel("map", s.write, s.items, nest, 0, str(s))]

    def _byte_product(self, c: Contraction) -> list[Kernel]:
        s = ByteProductSchedule(c, self.target)
        return [self._cpu_kernel("contraction", s.write, s.items, c.nest, s.flops, str(s))]

    def _few_rows(self, c: Contraction) -> list[Kernel]:
        s = FewRowsSchedule(c, self.target)
        return [self._cpu_kernel("contraction", s.write, s.items, c.nest, c.nest.flops, str(s))]

    def _cpu_contraction(self, c: Contraction, tiling: Callable[[], Tiling]) -> list[Kernel]:
        s = ContractionSchedule(c, tiling())
        packing = [self._cpu_kernel("pack", s.write_packing, s.packing_items, c.nest, 0, str(s))] if s.shared_b else []
        return [*packing, self._cpu_kernel("contraction", s.write, s.items, c.nest, c.nest.flops, str(s))]

    def _cpu_kernel(
        self, kind: str, write: Callable[[Writer, Index], None], items: int, nest: Nest, flops: int, schedule: str
    ) -> Kernel:
        w = Writer(self.target)
        write(w, w.work_item(items))
        return w.finish(kind, items, 1, nest.nodes, flops, schedule)
