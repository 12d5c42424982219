"""Picks a schedule for each nest, writes its kernels, and moves the packing of fixed operands out of loops."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tfl.devices.compiler.emit.writer import Writer
from tfl.devices.compiler.loops.calls import Call, Function, Statement
from tfl.devices.compiler.loops.expr import Expr, Region
from tfl.devices.compiler.loops.index import Index, extent
from tfl.devices.compiler.loops.nests import Control, Nest, all_statements
from tfl.devices.compiler.loops.signatures import Signature
from tfl.devices.compiler.schedules.contraction import Contraction, stride_of
from tfl.devices.compiler.schedules.cpu_attention import attention_schedule
from tfl.devices.compiler.schedules.cpu_attention.few_queries import FewQueries
from tfl.devices.compiler.schedules.cpu_byte_products import ByteProductSchedule
from tfl.devices.compiler.schedules.cpu_chunks import chunk_kernel
from tfl.devices.compiler.schedules.cpu_contraction import ContractionSchedule
from tfl.devices.compiler.schedules.cpu_few_rows import FewRowsSchedule, has_few_rows
from tfl.devices.compiler.schedules.cpu_maps import MapSchedule
from tfl.devices.compiler.schedules.cpu_rounding import RoundingSchedule
from tfl.devices.compiler.schedules.cpu_tiles import Tiling, gains_by_pairs, tilings
from tfl.devices.compiler.schedules.gpu import gpu_options
from tfl.devices.compiler.schedules.scan_scatter import schedule_cpu_sweep
from tfl.devices.compiler.target import Choose, Command, Kernel, Target
from tfl.engine.program.open_sizes import is_open, typical

_MOST_PACKED_BYTES, _MANY_ROWS = 2**25, 256
_ROWS_THAT_REPAY_PACKING = 128


class Scheduler:
    def __init__(self, target: Target, steady: Collection[Region], choose: Choose | None) -> None:
        self.target, self.steady, self.choose = target, steady, choose
        self.setup: list[Command] = []  # To be run again only when a steady input changes.
        self.never_prepacked: Collection[Region] = ()
        self._written: dict[Hashable, tuple[list[Any], list[Kernel]]] = {}  # By the nest's signature.
        self._of_function: dict[tuple[Function, bool], list[Kernel]] = {}

    def schedule(
        self,
        statements: Sequence[Statement],
        varying: Collection[Region] | None = None,
        before: list[Command] | None = None,
    ) -> list[Command]:
        """Inside a loop, `varying` is what the loop writes, and `before` is the list of commands that it will join."""
        commands: list[Command] = []
        for statement in statements:
            if isinstance(statement, Control) and statement.kind == "map":
                commands.append(self._map(statement, commands))
                continue
            if isinstance(statement, Control):
                inner: list[Statement] = [statement, *all_statements(statement.bodies)]
                written = {region.buffer for part in inner for region in part.writes}
                outside = (varying, before) if statement.kind == "cond" else (written, commands)
                bodies = [self.schedule(body, *outside) for body in statement.bodies]
                commands.append(replace(statement, bodies=bodies))  # type: ignore[arg-type]
                continue
            b, home = _fixed_operand(statement.function.nest), commands
            if b and b.index and (region := statement.argument(b.data)) not in self.never_prepacked:
                if (region in self.steady or region.data is not None) and not b.index.is_open:
                    home = self.setup
                elif before is not None and varying is not None and region.buffer not in varying:
                    home = commands if _is_better_packed_in_passing(statement.function.nest, region) else before
            *packing, kernel = self._kernels(statement, home is not commands)
            home += packing
            commands.append(kernel)
        return commands

    @functools.cached_property
    def _for_one_thread(self) -> Scheduler:
        scheduler = Scheduler(self.target._replace(units=1), self.steady, None)
        scheduler.setup = self.setup
        return scheduler

    def _map(self, control: Control[Call], before: list[Command]) -> Kernel:
        (body,) = control.bodies
        written = {region for statement in body for region in statement.writes}
        kernels = self._for_one_thread.schedule(body, written, before)
        return chunk_kernel(control, [kernel for kernel in kernels if isinstance(kernel, Kernel)], self.target)

    def _kernels(self, call: Call, b_is_fixed: bool) -> list[Kernel]:
        if (key := (call.function, b_is_fixed)) not in self._of_function:
            self._of_function[key] = self._shared_kernels(call.function.nest, b_is_fixed)
        arguments = zip(call.function.parameters, call.regions, strict=True)
        return _moved(self._of_function[key], arguments, tuple(call.nodes))

    def _shared_kernels(self, nest: Nest, b_is_fixed: bool) -> list[Kernel]:
        """Different functions, such as those of two loops, may still have the same kernels."""
        signature = Signature(nest)
        if (signature.key, b_is_fixed) not in self._written:
            self._written[signature.key, b_is_fixed] = (list(signature.parts), self._write(nest, b_is_fixed))
        parts, kernels = self._written[signature.key, b_is_fixed]
        return _moved(kernels, zip(parts, signature.parts, strict=True), ())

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
        if nest.product.may_round and gains_by_pairs(paired := c.in_pairs(), target, b_is_fixed):
            c = paired
        return [partial(self._cpu_contraction, c, tiling, nest.flops) for tiling in tilings(c, target, b_is_fixed)]

    def _cpu_map(self, nest: Nest) -> list[Kernel]:
        schedule = MapSchedule(nest, self.target)
        return [self._cpu_kernel(schedule.kind, schedule.write, schedule.items, 0, str(schedule))]

    def _attention(self, nest: Nest) -> list[Kernel]:
        s = attention_schedule(nest, self.target)
        kernels = [self._cpu_kernel("attention", s.write, s.items, s.flops, str(s))]
        if isinstance(s, FewQueries) and s.parts > 1:
            kernels.append(self._cpu_kernel("map", s.write_joining, s.outer_items, 0, f"{s}, joined"))
        return kernels

    def _rounding(self, nest: Nest) -> list[Kernel]:
        s = RoundingSchedule(nest, self.target)
        return [self._cpu_kernel("map", s.write, s.items, 0, str(s))]

    def _byte_product(self, c: Contraction) -> list[Kernel]:
        s = ByteProductSchedule(c, self.target)
        return [self._cpu_kernel("contraction", s.write, s.items, s.flops, str(s))]

    def _few_rows(self, c: Contraction) -> list[Kernel]:
        s = FewRowsSchedule(c, self.target)
        return [self._cpu_kernel("contraction", s.write, s.items, c.nest.flops, str(s))]

    def _cpu_contraction(self, c: Contraction, tiling: Callable[[], Tiling], flops: int) -> list[Kernel]:
        s = ContractionSchedule(c, tiling())
        packing = [self._cpu_kernel("pack", s.write_packing, s.packing_items, 0, str(s))] if s.shared_b else []
        return [*packing, self._cpu_kernel("contraction", s.write, s.items, flops, str(s))]

    def _cpu_kernel(
        self, kind: str, write: Callable[[Writer, Index], None], items: int, flops: int, schedule: str
    ) -> Kernel:
        w = Writer(self.target)
        write(w, w.work_item(items))
        return w.finish(kind, items, 1, flops, schedule)


def _fixed_operand(nest: Nest) -> Expr | None:
    """A product's `b`, if it is a plain load at the same places in every iteration of the loops around it."""
    product = nest.product
    return product.b if product and product.b.op == "load" and product.b.vars <= {*nest.axes, *product.inner} else None


def _is_better_packed_in_passing(nest: Nest, b: Region) -> bool:
    """Beside a product with many rows, packing takes little time, and a whole copy of a large `b` much memory."""
    return typical(b.nbytes) > _MOST_PACKED_BYTES and Contraction(nest).m >= _MANY_ROWS


def read_both_ways(statements: Sequence[Statement], steady: Collection[Region]) -> set[Region]:
    """The weights that products of many rows read both as they lie and transposed, as the backward pass does with those
    that are frozen. If they are large, two packed copies of each are not worth the little time that they save."""

    @functools.cache
    def way_of(function: Function) -> bool | None:
        c = Contraction(function.nest)
        return (
            stride_of(c.b, c.columns[-1]) == 1 if c.m >= _ROWS_THAT_REPAY_PACKING or is_open(extent(c.rows)) else None
        )

    ways: dict[Region, set[bool | None]] = defaultdict(set)
    for call in all_statements([statements]):
        if isinstance(call, Call) and (b := _fixed_operand(call.function.nest)) and call.argument(b.data) in steady:
            ways[call.argument(b.data)].add(way_of(call.function))
    found = {region for region, own in ways.items() if own == {False, True}}
    return found if sum(typical(region.nbytes) for region in found) > _MOST_PACKED_BYTES else set()


def _moved(kernels: Sequence[Kernel], pairs: Iterable[tuple[Any, Any]], nodes: tuple[str, ...]) -> list[Kernel]:
    """With other regions and counters, as `pairs` of the old and the new say, and with new memory between them."""
    own: dict[Any, Any] = {region: replace(region) for kernel in kernels[:-1] for region in kernel.writes}
    own.update(pairs)
    copies = list(map(copy.copy, kernels))
    for kernel in copies:
        kernel.nodes = nodes
        kernel.regions = [own[region] for region in kernel.regions]
        kernel.writes = [own[region] for region in kernel.writes]
        kernel.counters = [own.get(counter, counter) for counter in kernel.counters]
    return copies
