"""Writes the text of one kernel. All names in it are made here, so nothing of the user's gets into it."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.dialects import dialect_of
from tfl.devices.compiler.emit.operations import size_formula
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr, Loaded, Region
from tfl.devices.compiler.loops.index import Atom, Digit, Index, Var, is_long, number
from tfl.devices.compiler.loops.nests import Store
from tfl.devices.compiler.target import CACHE_LINE, Kernel, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import BOOL, DType
from tfl.engine.program.open_sizes import (
    divides,
    is_open,
    same,
    surely_at_most,
    typical,
)


class Writer:
    """The body of one kernel. An expression is a vector exactly if it depends on `lane`."""

    def __init__(self, target: Target, wide_indices: bool = True) -> None:
        self.target, self.dialect = target, dialect_of(target)
        self.index_type = "i64" if wide_indices else "i32"
        self.lane: Var | None = None
        self.lines: list[str] = []
        self.declarations: list[str] = []
        self.regions: dict[Region, str] = {}  # The arguments.
        self._inner: dict[Region, tuple[str, str]] = {}  # The kernel's own pointers, and their address spaces.
        self.written: set[Region] = set()
        self.scratch_bytes = 0
        self.counters: list[Var | str] = []  # Of loops around the kernel, and the dimensions that it needs.
        self._sizes: dict[int | str, str] = {}
        self.known: ChainMap[Any, str] = ChainMap()  # The names of what has been computed in the enclosing scopes.
        self._vars: dict[Var, str] = {}
        self._count, self._depth = 0, 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def declare(self, c_type: str, text: str, prefix: str = "v") -> str:
        name = self.name(prefix)
        self.line(f"{c_type} {name} = {text};")
        return name

    @contextlib.contextmanager
    def block(self, header: str | None) -> Iterator[None]:
        """A scope for what is computed inside. Without a header it needs no braces, since no name is used twice."""
        if header:
            self.line(f"{header} {{")
            self._depth += 1
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        if header:
            self._depth -= 1
            self.line("}")

    def when_equal(self, index: Index, size: int) -> contextlib.AbstractContextManager[None]:
        return self.block(None if index == number(size) else f"if ({self.index(index)} == {self.size(size)})")

    @contextlib.contextmanager
    def loop(
        self, var: Var, start: int | str = 0, stop: int | str | None = None, step: int = 1, unroll: int = 1
    ) -> Iterator[Index]:
        """A loop over `var`, or over part of its range."""
        name = self._vars[var] = self.name("at")
        start, stop = (
            bound if isinstance(bound, str) else self.size(bound)
            for bound in (start, var.size if stop is None else stop)
        )
        if (start, stop) == ("0", "1"):
            self._vars[var] = "0"
            with self.block(None):
                yield var.index
            return
        if unroll > 1 or not self.target.is_gpu:  # Left to itself, a compiler unrolls at great cost in its own time.
            self.line(self.dialect.unroll(unroll))
        with self.block(f"for ({self.index_type} {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield var.index

    def loop_within(
        self, count: int, first: Index, total: int, start: str = "0"
    ) -> contextlib.AbstractContextManager[Index]:
        """A loop over the `count` things from `first` on, or over as many as there are of `total`."""
        is_short = not surely_at_most(first.highest + count, total)
        return self.loop(
            Var(count), start, self.index(self.at_most(number(total) - first, count)) if is_short else None
        )

    def let(self, size: int, text: str) -> Index:
        """A value in [0, size) that the kernel computes."""
        var = Var(size)
        if is_long(size):
            self._vars[var] = self.declare(f"const {self.index_type}", text, "at")
        return var.index

    def at_most(self, index: Index, bound: int) -> Index:
        if surely_at_most(index.highest, bound):
            return index
        text, most = self.index(index), self.size(bound)
        return self.let(bound + 1, f"{text} < {most} ? {text} : {most}")

    def size(self, size: int) -> str:
        """An open size is worked out from the dimensions at the top of the kernel."""
        if not is_open(size):
            return str(size)
        if size not in self._sizes:
            text = size_formula(size, self.counter)
            self._sizes[size] = name = self.name("size")
            self.declarations.append(f"  const {self.index_type} {name} = {text};")
        return self._sizes[size]

    def counter(self, counter: Var | str) -> str:
        if counter not in self.counters:
            self.counters.append(counter)
        return f"counter{self.counters.index(counter)}"

    def either(self, condition: bool | str) -> Iterator[bool]:
        """Gives each value that the condition may have, inside the branch for it."""
        if isinstance(condition, bool):
            yield condition
            return
        for header, holds in ((f"if ({condition})", True), ("else", False)):
            with self.block(header):
                yield holds

    def at_least(self, size: int, least: int) -> bool | str:
        """A condition for `either`."""
        return surely_at_most(least, size) or (is_open(size) and f"{self.size(size)} >= {least}")

    @contextlib.contextmanager
    def vectors(self, lanes: int) -> Iterator[Index]:
        """Inside, whatever uses the index that this gives is computed for all its values at once."""
        outer, lane = self.lane, Var(lanes)
        self.lane = lane if lanes > 1 else outer
        yield lane.index
        self.lane = outer

    def work_item(self, count: int) -> Index:
        """Which of the kernel's `count` pieces of work this is. On a GPU, each is a work-group."""
        return self.let(count, "item")

    def member(self, group_size: int) -> Index:
        """On a GPU, which work-item of its group this is."""
        return self.let(group_size, "member")

    def local_array(self, dtype: DType, size: int) -> Region:
        region, name = Region(dtype, size), self.name("shared")
        c_type = self.dialect.scratch_space + f.storage_type(dtype)
        self.declarations.append(f"  {c_type} *{name} = ({c_type} *)(scratch + {self.scratch_bytes});")
        lines = ceil_div(region.nbytes, CACHE_LINE) if self.target.is_gpu else region.nbytes // CACHE_LINE + 1
        self.scratch_bytes += lines * CACHE_LINE
        self._inner[region] = (name, self.dialect.scratch_space)
        return region

    def offset_pointer(self, region: Region, offset: Index) -> Region:
        """A region to load from, which begins `offset` elements into another."""
        if (region, offset) not in self.known:
            c_type = f"{self.space(region)}const {f.storage_type(region.dtype)}*"
            self.known[region, offset] = self.declare(c_type, f"{self.pointer(region)} + {self.index(offset)}", "from")
        shifted = Region(region.dtype, 0)
        self._inner[shifted] = (self.known[region, offset], self.space(region))
        return shifted

    def anchored(self, expr: Expr, loops: Collection[Var]) -> Expr:
        """The same expression, with the part of each load's place that the `loops` do not change worked out here."""

        def shifted(load: Expr) -> Expr | None:
            if load.op != "load" or load.index is None:
                return None
            moving = {*loops, self.lane}
            fixed = Index({atom: scale for atom, scale in load.index.terms.items() if atom.vars.isdisjoint(moving)})
            return x.load(self.offset_pointer(load.data, fixed), load.index - fixed)

        return x.transform([expr], shifted, {})[0]

    def pointer(self, region: Region) -> str:
        return (
            self._inner[region][0]
            if region in self._inner
            else self.regions.setdefault(region, f"p{len(self.regions)}")
        )

    def space(self, region: Region) -> str:
        return self._inner[region][1] if region in self._inner else self.dialect.global_space

    def index(self, index: Index) -> str:
        terms = [
            (scale, self._atom(atom))
            for atom, scale in sorted(index.terms.items(), key=lambda term: -abs(typical(term[1])))
        ]
        parts = [name if same(scale, 1) else f"{name} * {self.size(scale)}" for scale, name in terms]
        parts += [self.size(index.constant)] if not same(index.constant, 0) or not parts else []
        return parts[0] if len(parts) == 1 and " " not in parts[0] else f"({' + '.join(parts)})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            if atom not in self._vars:  # A counter of a loop around the kernel.
                name = self.counter(atom)
                self._vars[atom] = name if self.index_type == "i64" else f"(i32){name}"
            return self._vars[atom]
        if atom not in self.known:
            if isinstance(atom, Loaded):
                value, last = self.value(atom.expr), self.size(atom.size - 1)
                text = f"{value} < 0 ? 0 : {value} > {last} ? {last} : {value}"
            else:
                assert isinstance(atom, Digit)
                parts = [atom.of.highest, atom.divisor, 1 if atom.modulus is None else atom.modulus]
                unsigned = "(u32)" if all(part < 2**32 for part in parts) else "(u64)"  # The shorter divides faster.
                text = unsigned + self.index(atom.of)
                text += "" if same(atom.divisor, 1) else f" / {unsigned}{self.size(atom.divisor)}"
                text += "" if atom.modulus is None else f" % {unsigned}{self.size(atom.modulus)}"
            self.known[atom] = self.declare(f"const {self.index_type}", text, "at")
        return self.known[atom]

    def lanes_of(self, part: Expr | Index) -> int:
        return self.lane.size if self.lane in part.vars and self.lane else 1

    def value(self, expr: Expr, lanes: int = 1) -> str:
        """The name of a variable that holds `expr`, repeated to `lanes` if it is a scalar."""
        own = self.lanes_of(expr)
        if expr.op == "constant":
            return f.splat(f.literal(x.value_of(expr), expr.dtype), expr.dtype, lanes)
        if expr not in self.known:
            self.known[expr] = self._compute(expr, own)
        return self.known[expr] if own > 1 else f.splat(self.known[expr], expr.dtype, lanes)

    def _compute(self, expr: Expr, lanes: int) -> str:
        c_type = f.register_type(expr.dtype, lanes)
        if expr.op == "reduce":
            raise AssertionError("reductions are written before what uses them")
        if lanes > 1 and not self._is_vectorizable(expr):
            parts = [self.value(part) for part in self._lane_by_lane(expr)]
            return self.declare(c_type, ("-" if expr.dtype == BOOL else "") + self.dialect.vector(c_type, parts))
        if expr.op == "branch":
            return self._branch(expr, lanes)
        if expr.index is None:
            return self.declare(c_type, f.apply(expr.op, expr, [self.value(arg, lanes) for arg in expr.args], lanes))
        if expr.op == "load":
            return self.declare(c_type, f.from_storage(self._element(expr.data, expr.index, lanes), expr.dtype, lanes))
        is_short = lanes > 1 and expr.index.stays_below(2**31) and (expr.op != "within" or expr.data < 2**31)
        scalar = "i32" if is_short else "i64"
        position = self._position(expr.index, scalar, lanes)
        if expr.op == "within":
            size = f"({scalar}){self.size(expr.data)}" if lanes > 1 else self.size(expr.data)
            return self.declare(c_type, f.convert(f"({position} >= 0) & ({position} < {size})", "i32", lanes))
        return self.declare(
            c_type, f.narrowed(f.convert(position, f.register_type(expr.dtype), lanes), expr.dtype, lanes)
        )

    def _is_vectorizable(self, expr: Expr) -> bool:
        assert self.lane
        if expr.index is None:
            return expr.op != "branch" or self.lane not in expr.args[0].vars
        return expr.index.is_contiguous(self.lane) if expr.op == "load" else expr.index.stride(self.lane) is not None

    def _lane_by_lane(self, expr: Expr) -> list[Expr]:
        assert self.lane
        return [x.substitute([expr], {self.lane: number(lane)})[0] for lane in range(self.lane.size)]

    def _first_lane(self, index: Index) -> str:
        return self.index(index.substitute({self.lane: number(0)}) if self.lane else index)

    def _position(self, index: Index, scalar: str, lanes: int) -> str:
        if lanes == 1 or self.lane is None:
            return self.index(index)
        c_type = f.widen(scalar, lanes)
        steps = self.dialect.vector(
            c_type, [f"({scalar}){self.size(lane * index.terms[self.lane])}" for lane in range(lanes)]
        )
        return self.declare(c_type, f"splat_{c_type}({self._first_lane(index)}) + {steps}")

    def _branch(self, expr: Expr, lanes: int) -> str:
        condition, name = self.value(expr.args[0]), self.name("v")
        self.line(f"{f.register_type(expr.dtype, lanes)} {name};")
        for header, side in zip((f"if ({condition})", "else"), expr.args[1:], strict=True):
            with self.block(header):
                self.line(f"{name} = {self.value(side, lanes)};")
        return name

    def _element(self, region: Region, index: Index, lanes: int) -> str:
        pointer, position = self.pointer(region), self._first_lane(index)
        if lanes == 1:
            return f"{pointer}[{position}]"
        # A GPU takes a vector apart unless it is known to be aligned. There each region begins a buffer of its own.
        others = [scale for atom, scale in index.terms.items() if atom is not self.lane]
        is_aligned = self.target.is_gpu and all(divides(lanes, part) for part in (index.constant, *others))
        c_type = ("" if is_aligned else "loose_") + f.storage_type(region.dtype, lanes)
        return f"*({self.space(region)}{c_type} *)({pointer} + {position})"

    def transposed(self, rows: Sequence[str], dtype: DType) -> Sequence[str]:
        """Turns a square of as many vectors as each has lanes."""
        c_type = f.register_type(dtype, len(rows))
        for _ in range(len(rows).bit_length() - 1):
            pairs = list(zip(rows[::2], rows[1::2], strict=True))
            rows = [self.declare(c_type, f"{half}_{c_type}({a}, {b})") for half in ("even", "odd") for a, b in pairs]
        return rows

    def prefetch(self, load: Expr, ahead: int, is_far: bool = False) -> None:
        """Asks for the memory so many elements after a load's, which need not exist. What `is_far` from being
        used goes only as far as the second cache."""
        assert load.index
        self.line(f"PREFETCH({self.pointer(load.data)}, {self._first_lane(load.index + ahead)}, {2 if is_far else 3});")

    def store(self, region: Region, index: Index, value: str) -> None:
        """Stores a value that has as many lanes as `index`."""
        lanes = self.lanes_of(index)
        self.written.add(region)
        if self.lane and lanes > 1 and not index.is_contiguous(self.lane):
            for lane in range(lanes):
                self.store(region, index.substitute({self.lane: number(lane)}), self.dialect.lane(value, lane))
        else:
            self.line(f"{self._element(region, index, lanes)} = {f.to_storage(value, region.dtype, lanes)};")

    def store_all(self, stores: Sequence[Store]) -> None:
        values = [self.value(store.value, self.lanes_of(store.index)) for store in stores]
        for store, value in zip(stores, values, strict=True):
            self.store(store.region, store.index, value)

    def hoist(self, exprs: Sequence[Expr], varying: frozenset[Var]) -> None:
        """Computes, before a loop over `varying`, the parts that are the same in every iteration."""
        pending, seen = list(exprs), set()
        while pending:
            expr = pending.pop()
            if expr not in seen and expr not in self.known:
                seen.add(expr)
                if expr.vars.isdisjoint(varying) and not any(
                    part.op in ("reduce", "accumulator") and part not in self.known for part in x.walk([expr])
                ):
                    self.value(expr)
                elif expr.op not in ("branch", "reduce"):
                    pending += expr.args

    def finish(self, kind: str, groups: int, group_size: int, flops: int = 0, schedule: str = "") -> Kernel:
        # A GPU's kernel is inlined into an entry point that says `restrict`, and its work-items share their scratch.
        alone = "" if self.target.is_gpu else "restrict "
        parameters = [self.dialect.pointer(r, alone + name, r in self.written) for r, name in self.regions.items()]
        parameters += [f"const i64 counter{i}" for i in range(len(self.counters))]
        parameters += ["const i64 item", *["const i32 member"] * self.target.is_gpu]
        parameters += [f"{self.dialect.scratch_space}char *{alone}scratch"]
        header = f"{self.dialect.qualifiers(self.target)} void KERNEL({', '.join(parameters)}) {{"
        source = "\n".join([header, *self.declarations, *self.lines, "}"])
        regions, writes = list(self.regions), [region for region in self.regions if region in self.written]
        return Kernel(
            kind,
            source,
            regions,
            writes,
            self.counters,
            groups,
            group_size,
            self.scratch_bytes,
            (),
            flops,
            schedule,
        )


def moved(stores: Sequence[Store], values: Mapping[Var, Index]) -> list[Store]:
    exprs = x.substitute([store.value for store in stores], values)
    return [
        Store(store.region, store.index.substitute(values), expr) for store, expr in zip(stores, exprs, strict=True)
    ]


def with_accumulator(stores: Sequence[Store], accumulator: Expr) -> list[Store]:
    exprs = x.transform([s.value for s in stores], lambda expr: accumulator if expr.op == "accumulator" else None, {})
    return [Store(store.region, store.index, expr) for store, expr in zip(stores, exprs, strict=True)]
