"""Turns a Program into loop nests, one for each tensor that is stored."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.attention_nests import attention_nest, score
from tfl.devices.compiler.loops.byte_products import groups_product, rounding_nest
from tfl.devices.compiler.loops.calls import Call, Functions, Statement
from tfl.devices.compiler.loops.decoding import decoded_element, decodes_in_vectors, packed_bytes
from tfl.devices.compiler.loops.expr import Expr, Frame, Loaded, Region
from tfl.devices.compiler.loops.forms import Form, form_of
from tfl.devices.compiler.loops.fusion import fuse
from tfl.devices.compiler.loops.index import (
    ZERO,
    Index,
    Var,
    extent,
    flatten,
    is_long,
    number,
    unflatten,
)
from tfl.devices.compiler.loops.nests import Control, Home, Nest, Product, Store, Sweep, dense_home
from tfl.devices.compiler.loops.storage import ELEMENTWISE, PRODUCTS, VIEWS, behind_views, choose_stored, taps
from tfl.devices.compiler.loops.transforms import transform_nest
from tfl.engine.program.dtypes import BOOL, reduction_identity
from tfl.engine.program.ir import Instr, Program, Tensor, bodies, users_in
from tfl.engine.program.open_sizes import (
    is_open,
    same,
    text_of,
    typical,
)
from tfl.graphio.data.tensors.floats import is_float

Coordinates = tuple[Index, ...]
_OWN_NESTS = {
    "attend": attention_nest,
    "attend_back": attention_nest,
    "transform": transform_nest,
    "round_groups": rounding_nest,
}


def new_home(tensor: Tensor) -> Home:
    return dense_home(Region(tensor.dtype, tensor.size), tensor.shape)


def build_nests(program: Program, inputs: Sequence[Home], outputs: Sequence[Home]) -> list[Statement]:
    """Statements that leave each of the program's outputs in the home given for it."""
    builder = _Builder(program, dict(zip(program.inputs, inputs, strict=True)))
    copies = []
    for tensor, home in zip(program.outputs, outputs, strict=True):
        if tensor in builder.homes or tensor.prim == "constant" or (tensor.producer and bodies(tensor.producer)):
            copies.append((tensor, home))
        else:
            builder.homes[tensor] = home
    builder.frame_padded_tensors()
    for instr in program.instrs:
        builder.add(instr)
    for tensor, home in copies:
        builder.copy(tensor, home)
    return builder.statements


def _body(program: Program, inputs: Sequence[Home], outputs: Sequence[Home]) -> list[Statement]:
    return fuse(build_nests(program, inputs, outputs), {home.region for home in outputs})


def _axes(shape: Sequence[int]) -> tuple[list[Var], Coordinates]:
    axes = [Var(size) for size in shape]
    return axes, tuple(axis.index for axis in axes)


def _replaced(at: Coordinates, axis: int, count: int, *new: Index) -> Coordinates:
    return (*at[:axis], *new, *at[axis + count :])


class _Builder:
    def __init__(self, program: Program, inputs: Mapping[Tensor, Home]) -> None:
        self.program = program
        self.stored = choose_stored(program)
        self.homes = dict(inputs)
        self.ready = set(inputs)  # The tensors whose homes hold their values by now.
        self.framed: set[Tensor] = set()
        self.statements: list[Statement] = []
        self._values: dict[tuple[Tensor, Coordinates], Expr] = {}
        self._computed: dict[Instr, None] = {}  # The instructions that do the work of the nest that is being built.
        # What was found for each form.
        self._functions = Functions()
        self._workers: dict[Hashable, list[int]] = {}
        self._answers: dict[Hashable, bool] = {}

    def frame_padded_tensors(self) -> None:
        """Lets a tensor's maker write it straight into the middle of its padded form."""
        for instr in self.program.instrs:
            inner, padded = instr.inputs[0] if instr.inputs else instr.output, instr.output
            if instr.prim == "pad" and padded in self.stored and padded not in self.homes and inner.size:
                before, fill = instr.attrs["before"], instr.attrs["value"]
                sizes = (*padded.shape, *inner.shape, *before)
                frame = Frame((padded.dtype.char, repr(fill), *map(text_of, sizes)), fill, any(map(is_open, sizes)))
                home = self.homes[padded] = dense_home(Region(padded.dtype, padded.size, frame=frame), padded.shape)
                self.framed.add(padded)
                if inner not in self.homes and (inner.prim in ELEMENTWISE or inner.prim in (*PRODUCTS, "reduce")):
                    self.stored.add(inner)
                    self.homes[inner] = _inside(home, before)

    def add(self, instr: Instr) -> None:
        tensor = instr.output
        if instr.prim == "constant":
            if tensor.size > 1:
                self.homes[tensor] = dense_home(Region(tensor.dtype, tensor.size, tensor.value), tensor.shape)
                self.ready.add(tensor)
        elif instr.prim == "map":
            self._add_map(instr)
        elif bodies(instr):
            self._add_control(instr)
        elif instr.prim in _OWN_NESTS:
            homes = [self.homes.setdefault(result, new_home(result)) for result in instr.outputs]
            self._add_call(self._form(tensor, homes), instr, lambda: _OWN_NESTS[instr.prim](instr, homes, self.value))
            self.ready.update(instr.outputs)
        elif tensor in self.framed:
            inside = _inside(self.homes[tensor], instr.attrs["before"])
            if instr.inputs[0] not in self.homes or self.homes[instr.inputs[0]].region is not inside.region:
                self.copy(instr.inputs[0], inside)
            self.ready.add(tensor)
        else:
            for tensor in instr.outputs:
                if tensor in self.stored:
                    self.store(tensor)

    def store(self, tensor: Tensor) -> Home:
        if tensor not in self.ready:
            home = self.homes[tensor] = self.homes.get(tensor) or new_home(tensor)
            self.copy(tensor, home)
            self.ready.add(tensor)
        return self.homes[tensor]

    def copy(self, tensor: Tensor, home: Home) -> None:
        """Adds the nest that computes `tensor` into `home`."""
        if tensor.size == 0:
            return
        instr = None if tensor in self.ready else tensor.producer
        if instr and instr.prim in PRODUCTS:
            self._store_operands(instr)
        form = self._form(tensor, [home])
        if instr and instr.prim == "scatter":
            form = form._replace(key=(form.key, self._is_sparse(instr)))
        self._add_call(form, instr, lambda: self._nest(tensor, instr, home))

    def _form(self, tensor: Tensor, targets: Sequence[Home] = ()) -> Form:
        return form_of(tensor, targets, self.homes, self.ready)

    def _add_call(self, form: Form, last: Instr | None, build: Callable[[], Nest]) -> None:
        def build_once() -> Nest:
            self._values, self._computed = {}, {}
            self._note(last)
            nest = build()
            self._workers[form.key] = list(map(form.instrs.index, self._computed))
            return nest

        call = self._functions.call(form.key, form.regions, {}, build_once)
        assert call
        call.nodes = {origin.name: None for i in self._workers[form.key] if (origin := form.instrs[i].origin)}
        call.stays_late = any(instr.prim == "again" for instr in form.instrs)
        self.statements.append(call)

    def _nest(self, tensor: Tensor, instr: Instr | None, home: Home) -> Nest:
        axes, at = _axes(tensor.shape)
        nest = Nest([axis for axis in axes if is_long(axis.size)], [])
        if instr and instr.prim == "dot_groups":
            value = groups_product(instr, nest, at, self.value)
        elif instr and instr.prim in PRODUCTS:
            value = self._product(instr, nest, at)
        elif instr and instr.prim == "cumsum":
            nest.sweep, value = Sweep(axes[instr.attrs["axis"]]), self.value(instr.inputs[0], at)
        elif instr and instr.prim == "scatter":
            value = self._scatter(instr, nest, axes[0], at)
        else:
            value = self.value(tensor, at)
        nest.stores.append(Store(home.region, home.at(at), value))
        return nest

    def _note(self, instr: Instr | None) -> None:
        if instr and instr.prim not in VIEWS and instr.inputs:
            self._computed[instr] = None

    def value(self, tensor: Tensor, at: Coordinates) -> Expr:
        if tensor.size == 0:  # Only a branch that is never taken, or a failed check, asks.
            return x.scalar(0, tensor.dtype)
        if tensor in self.ready:
            return self.homes[tensor].load(at)
        if (tensor, at) not in self._values:
            assert tensor.producer
            self._note(tensor.producer)
            self._values[tensor, at] = self._compute(tensor.producer, tensor, at)
        return self._values[tensor, at]

    def _broadcast(self, tensor: Tensor, at: Coordinates) -> Expr:
        own = at[len(at) - tensor.rank :]
        return self.value(tensor, tuple(ZERO if size == 1 else i for size, i in zip(tensor.shape, own, strict=True)))

    def _compute(self, instr: Instr, tensor: Tensor, at: Coordinates) -> Expr:
        if instr.prim in ELEMENTWISE:
            return x.make(instr.prim, tensor.dtype, [self._broadcast(operand, at) for operand in instr.inputs])
        if instr.prim == "constant":
            return x.scalar(tensor.value, tensor.dtype)
        if instr.prim == "size":
            return x.make("position", tensor.dtype, index=number(instr.attrs["size"]))
        if instr.prim == "iota":
            return x.make("position", tensor.dtype, index=at[0])
        source, attrs, axis = instr.inputs[0], instr.attrs, instr.attrs.get("axis", 0)
        match instr.prim:
            case "broadcast" | "stored" | "again":
                return self._broadcast(source, at)
            case "reshape":
                return self.value(source, _reshaped(at, tensor.shape, source.shape))
            case "transpose":
                return self.value(source, tuple(at[attrs["order"].index(i)] for i in range(source.rank)))
            case "slice":
                return self.value(source, _replaced(at, axis, 1, at[axis] * attrs["step"] + attrs["start"]))
            case "split":
                start = sum(part.shape[axis] for part in instr.outputs[: instr.outputs.index(tensor)])
                return self.value(source, _replaced(at, axis, 1, at[axis] + start))
            case "windows":
                return self.value(
                    source, _replaced(at, axis, 2, at[axis] * attrs["stride"] + at[axis + 1] * attrs["dilation"])
                )
            case "take":
                count = instr.inputs[1].rank
                row = Index({Loaded(self.value(instr.inputs[1], at[:count]), source.shape[0]): 1})
                return self.value(source, (row, *at[count:]))
            case "decode":
                return decoded_element(lambda place: self.value(source, place), attrs["format"], *at)
            case "words":
                return packed_bytes([self.value(source, (*at[:-1], at[-1] * 4 + i)) for i in range(4)])
            case "short_dot":
                return self._short_product(instr, at)
            case "scores":
                return score(instr, at, self.value)
            case "pad":
                inner = tuple(i - before for i, before in zip(at, attrs["before"], strict=True))
                inside = _all([x.within(i, size) for i, size in zip(inner, source.shape, strict=True)])
                return x.branch(inside, self.value(source, inner), x.scalar(attrs["value"], tensor.dtype))
            case "concat":
                return self._concat(instr.inputs, axis, at)
            case "overlap_add":
                return self._overlap_add(instr, at)
        return self._reduce(instr, at)

    def _concat(self, parts: Sequence[Tensor], axis: int, at: Coordinates) -> Expr:
        if len(parts) == 1:
            return self.value(parts[0], at)
        half = len(parts) // 2
        length = sum(part.shape[axis] for part in parts[:half])
        later = self._concat(parts[half:], axis, _replaced(at, axis, 1, at[axis] - length))
        return x.branch(x.within(at[axis], length), self._concat(parts[:half], axis, at), later)

    def _overlap_add(self, instr: Instr, at: Coordinates) -> Expr:
        """Each element gathers from the windows that cover it, so nothing is scattered."""
        source, (axis, stride, dilation) = instr.inputs[0], (instr.attrs[key] for key in ("axis", "stride", "dilation"))
        (count, size), step, zero = source.shape[axis : axis + 2], Var(taps(instr)), x.scalar(0, source.dtype)
        if source.size == 0:
            return zero
        if dilation == 1:
            window, tap = at[axis] // stride - step.index, at[axis] % stride + step.index * stride
            valid = x.within(tap, size)
        else:
            start, tap = at[axis] - step.index * dilation, step.index
            window, valid = start // stride, x.within(start % stride, 1)
        term = x.branch(
            _all([valid, x.within(window, count)]), self.value(source, _replaced(at, axis, 1, window, tap)), zero
        )
        return x.reduction("add", term, [step])

    def _reduce(self, instr: Instr, at: Coordinates) -> Expr:
        source, kind = instr.inputs[0], instr.attrs["kind"]
        if source.size == 0:
            return x.scalar(reduction_identity(kind, source.dtype), source.dtype)
        over, kept = {axis: Var(source.shape[axis]) for axis in instr.attrs["axes"]}, iter(at)
        term = self.value(
            source, tuple(over[axis].index if axis in over else next(kept) for axis in range(source.rank))
        )
        return x.reduction(kind, term, list(over.values()))

    def _store_operands(self, instr: Instr) -> None:
        """A product reads its operands many times, so each must be a load with constant strides, or decode one."""
        for position, operand in enumerate(instr.inputs):
            if instr.prim != "dot" or not self._decodes_as_it_loads(instr, position):
                self.store_strided(operand)

    def store_strided(self, tensor: Tensor) -> None:
        while tensor.size and not self._is_strided(tensor):
            source = tensor
            while source.producer and source.prim in VIEWS and not self._is_strided(source.producer.inputs[0]):
                source = source.producer.inputs[0]
            self.store(source)

    def _decodes_as_it_loads(self, instr: Instr, position: int) -> bool:
        """Whether an operand is a weight in a storage format, whose lanes run along the result's last axis, or along
        the one that is summed over, as they do in a backward pass."""
        operand, labels = instr.inputs[position], instr.attrs["labels"]
        long = [label for label, size in zip(labels[2], instr.output.shape, strict=True) if is_long(size)]
        source = behind_views(operand)
        if source.prim != "decode" or source in self.ready or not long or long[-1] in labels[1 - position]:
            return False
        inner = [label for label in labels[position] if label not in labels[2]]
        along = tuple(map(labels[position].index, [long[-1], *inner] if len(inner) == 1 else long[-1:]))
        return self._ask(operand, along, lambda element, axes: any(decodes_in_vectors(element, axes[i]) for i in along))

    def _is_strided(self, tensor: Tensor) -> bool:
        return tensor in self.ready or (tensor.prim in VIEWS and self._ask(tensor, "strided", _is_strided_load))

    def _ask(self, tensor: Tensor, question: Hashable, answer: Callable[[Expr, Sequence[Var]], bool]) -> bool:
        """About the expression for its elements, which is built once for each form."""
        key = question, self._form(tensor).key
        if key not in self._answers:
            axes, at = _axes(tensor.shape)
            self._values = {}
            self._answers[key] = answer(self.value(tensor, at), axes)
        return self._answers[key]

    def _product(self, instr: Instr, nest: Nest, at: Coordinates) -> Expr:
        (left, right, result), dtype = instr.attrs["labels"], instr.output.dtype
        inner = {
            label: Var(size) for label, size in zip(left, instr.inputs[0].shape, strict=True) if label not in result
        }
        if extent(inner.values()) == 0:
            return x.scalar(0, dtype)
        where = dict(zip(result, at, strict=True)) | {label: var.index for label, var in inner.items()}
        a, b = (
            self.value(t, tuple(where[label] for label in labels))
            for t, labels in zip(instr.inputs, (left, right), strict=True)
        )
        last = nest.axes[-1] if nest.axes else None
        a, b = (b, a) if last in a.vars else (a, b)
        is_matrix_product = last not in a.vars and last in b.vars and not same(extent(inner.values()), 1)
        if instr.prim == "dot" and not (is_matrix_product and is_float(dtype)):
            return x.reduction("add", x.make("multiply", dtype, (a, b)), list(inner.values()))
        # Walking `a` in the order of its memory makes the innermost loop long and contiguous.
        order = sorted(inner.values(), key=lambda var: -abs(typical((a.index and a.index.stride(var)) or 0)))
        merged, values = x.merge_axes(order, x.indices_in([a, b]))
        a, b = x.substitute([a, b], values)
        nest.product = Product(a, b, merged, instr.attrs.get("may_round", False))
        return x.make("accumulator", dtype, index=flatten(at, instr.output.shape))

    def _short_product(self, instr: Instr, at: Coordinates) -> Expr:
        *labels, result = instr.attrs["labels"]
        ((inner, count),) = (
            axis for axis in zip(labels[0], instr.inputs[0].shape, strict=True) if axis[0] not in result
        )

        def term(step: int) -> Expr:
            where = dict(zip(result, at, strict=True)) | {inner: number(step)}
            pairs = zip(instr.inputs, labels, strict=True)
            return x.make(
                "multiply", instr.output.dtype, [self.value(t, tuple(where[i] for i in own)) for t, own in pairs]
            )

        return functools.reduce(lambda a, b: x.make("add", a.dtype, (a, b)), map(term, range(count)))

    def _scatter(self, instr: Instr, nest: Nest, rows: Var, at: Coordinates) -> Expr:
        updates, indices = instr.inputs
        if indices.size == 0:
            return x.scalar(reduction_identity(instr.attrs["kind"], updates.dtype), updates.dtype)
        along = Var(indices.size)
        which = tuple(unflatten(along.index, indices.shape))
        row = Index({Loaded(self.value(indices, which), rows.size): 1})
        nest.sweep = Sweep(along, rows, row, instr.attrs["kind"], self._is_sparse(instr))
        return self.value(updates, (*which, *at[1:]))

    def _is_sparse(self, scatter: Instr) -> bool:
        """Whether its result is read only at the rows that it writes."""
        tensor, indices = scatter.output, scatter.inputs[1]
        looks_up = all(user.prim == "take" and user.inputs[1] is indices for user in self._users[tensor])
        return looks_up and tensor not in self.program.outputs

    @functools.cached_property
    def _users(self) -> Mapping[Tensor, list[Instr]]:
        return users_in(self.program)

    def _region_of(self, flag: Tensor) -> Region:
        """A region that begins with a stored scalar."""
        home = self.homes[flag]
        if home.offset != ZERO:
            self.copy(flag, home := new_home(flag))
        return home.region

    def _strided_home(self, tensor: Tensor) -> Home:
        """Where a view lies in what it is a view of."""
        self.store_strided(tensor)
        self._values, (axes, at) = {}, _axes(tensor.shape)
        load = self.value(tensor, at)
        assert load.index
        strides = [load.index.stride(axis) or 0 for axis in axes]
        return Home(load.data, strides, load.index.substitute(dict.fromkeys(axes, ZERO)))

    def _add_map(self, instr: Instr) -> None:
        homes, result, chunks = (
            list(map(self._strided_home, instr.inputs)),
            new_home(instr.output),
            instr.output.shape[:2],
        )
        counter = Var(math.prod(chunks))
        outer, inner = unflatten(counter.index, chunks)
        *sliced, own = (home.row(outer).row(inner) for home in (*homes[: instr.sliced], result))
        body = _body(bodies(instr)[0], sliced + homes[instr.sliced :], [own])
        self.statements.append(Control("map", [body], [result.region], counter, counter.size))
        self.homes[instr.output] = result
        self.ready.add(instr.output)

    def _add_control(self, instr: Instr) -> None:
        carried, varying = instr.attrs.get("carried", 0), instr.attrs.get("carried", 0) + instr.attrs.get("sliced", 0)
        operands = [self.store(tensor) for tensor in instr.inputs[carried:]]
        results = [new_home(tensor) for tensor in instr.outputs[carried:]]
        length = instr.attrs.get("length")
        counter = Var(2 if length is None else length or 1)
        # A carried value alternates between the two halves of one buffer, so that it is never copied.
        pairs = [dense_home(Region(t.dtype, 2 * t.size), (2, *t.shape)) for t in instr.outputs[:carried]]
        for initial, pair in zip(instr.inputs, pairs, strict=False):
            self.copy(initial, pair.row(ZERO))
        current = [pair.row(counter.index % 2) for pair in pairs]
        following = [
            p._replace(region=Region(p.region.dtype, 0, within=p.region)).row((counter.index + 1) % 2) for p in pairs
        ]
        control = Control[Call](
            instr.prim, [], [home.region for home in pairs + results], counter, carried=[p.region for p in pairs]
        )
        if instr.prim == "cond":
            control.flag = self._region_of(instr.inputs[0])
            control.bodies = [_body(body, operands[1:], results) for body in bodies(instr)]
        elif instr.prim == "while":
            control.flag, control.limit = pairs[0].region, instr.attrs["limit"]
            control.bodies = [_body(bodies(instr)[0], current + operands, following)]
        else:
            row = number(counter.size - 1) - counter.index if instr.attrs["reverse"] else counter.index
            sliced = [home.row(row) for home in operands[: varying - carried]]
            homes = following + [home.row(row) for home in results]
            control.limit = length
            control.bodies = [_body(bodies(instr)[0], current + sliced + operands[varying - carried :], homes)]
            current = [pair.row(number(instr.attrs["length"] % 2)) for pair in pairs]
        self.statements += [control] if length != 0 else []
        self.homes.update(zip(instr.outputs, current + results, strict=True))
        self.ready.update(instr.outputs)


def _is_strided_load(value: Expr, axes: Sequence[Var]) -> bool:
    return value.op == "load" and all(value.index and value.index.stride(axis) is not None for axis in axes)


def _inside(padded: Home, before: Sequence[int]) -> Home:
    return padded._replace(offset=padded.at([number(count) for count in before]))


def _all(conditions: Sequence[Expr]) -> Expr:
    result = x.scalar(True, BOOL)
    for condition in conditions:
        if condition.op == "constant":
            if not x.value_of(condition):
                return condition
        else:
            result = condition if result.op == "constant" else x.make("and", BOOL, (result, condition))
    return result


def _reshaped(at: Coordinates, shape: Sequence[int], source: Sequence[int]) -> Coordinates:
    """Coordinates in `source`. Each run of axes that the two shapes share is converted alone, so that a coordinate
    that is out of range in one run, as under a pad, cannot disturb the others."""
    mine = [(i, size) for i, size in zip(at, shape, strict=True) if is_long(size)]
    theirs = [size for size in source if is_long(size)]
    result: list[Index] = []
    while theirs:
        count, other_count = _shortest_common_run([size for _, size in mine], theirs)
        run, mine, other_run, theirs = mine[:count], mine[count:], theirs[:other_count], theirs[other_count:]
        position = flatten([i for i, _ in run], [size for _, size in run])
        result += [position // math.prod(other_run[1:]), *unflatten(position, other_run)[1:]]
    remaining = iter(result)
    return tuple(next(remaining) if is_long(size) else ZERO for size in source)


def _shortest_common_run(some: Sequence[int], others: Sequence[int]) -> tuple[int, int]:
    """How many leading sizes of each have the same product. At worst it is all of them."""
    ends = {product: count for count, product in enumerate(itertools.accumulate(others, operator.mul), 1)}
    for count, product in enumerate(itertools.accumulate(some, operator.mul), 1):
        if product in ends and (count < len(some)) == (ends[product] < len(others)):
            return count, ends[product]
    return len(some), len(others)
