"""Loop nests as text for people, in a notation like Python's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.calls import Call, Statement
from tfl.devices.compiler.loops.expr import Expr, Loaded, Region
from tfl.devices.compiler.loops.index import Atom, Digit, Index, Var
from tfl.devices.compiler.loops.nests import Control, Nest
from tfl.engine.program.dtypes import dtype_name

_INFIX = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "and", "or": "or",
    "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=",
}  # fmt: skip
_REDUCTIONS = {"add": "sum", "multiply": "product", "maximum": "max", "minimum": "min"}
_LETTERS = "ijklmnpqrs"


def loops_text(setup: Sequence[Statement], statements: Sequence[Statement], names: Mapping[Region, str]) -> str:
    listing = _Listing(names)
    if setup:
        listing.lines.append("once, and when a weight changes:")
        listing.add_all(setup, "  ")
    listing.add_all(statements, "")
    memory = [f"{name}: {dtype_name(region.dtype)}[{region.size}]" for region, name in listing.regions.items()]
    return "\n".join([*memory, "", *listing.lines])


class _Listing:
    def __init__(self, names: Mapping[Region, str]) -> None:
        self.given = names
        self.lines: list[str] = []
        self.regions: dict[Region, str] = {}
        self.counters: dict[Var, str] = {}
        self.vars: dict[Var, str] = {}  # Of the current nest, like `known`.
        self.known: dict[Expr, str] = {}

    def add_all(self, statements: Sequence[Statement], indent: str) -> None:
        for statement in statements:
            if isinstance(statement, Control):
                self._control(statement, indent)
            else:
                nest = statement.inlined()
                self._nest(nest if nest.has_own_order else nest.merged(), statement.nodes, indent)

    def _control(self, control: Control[Call], indent: str) -> None:
        counter = self.counters[control.counter] = f"turn{len(self.counters)}"
        flag = control.flag and self._region(control.flag)
        headers = {
            "scan": [f"for {counter} < {control.limit}, in order:"],
            "map": [f"for {counter} < {control.limit}, each on one thread:"],
            "while": [f"while {flag}[{counter}], with {counter} taking 0 and 1 by turns:"],
            "cond": [f"if {flag}[0]:", "else:"],
        }[control.kind]
        for header, body in zip(headers, control.bodies, strict=True):
            self.lines.append(indent + header)
            self.add_all(body, indent + "  ")

    def _nest(self, nest: Nest, nodes: Iterable[str], indent: str) -> None:
        self.vars, self.known, inside = {}, {}, indent + "  "
        header = f"for {self._ranges(nest.axes)}:" if nest.axes else "once:"
        self.lines.append(f"{indent}{header}  # {', '.join(nodes) or 'a copy'}")
        if product := nest.product:
            terms = f"{self._value(product.a)} * {self._value(product.b)}"
            self.lines.append(f"{inside}total = sum({terms} for {self._ranges(product.inner)})")
        if attention := nest.attention:
            logits = self._value(attention.logits, is_whole=True)
            self.lines.append(f"{inside}attention over {self._ranges([attention.key])}, with the logits {logits}")
        self._name_shared_parts(nest, inside)
        for store in nest.stores:
            index, value = store.index, self._value(store.value, is_whole=True)
            if nest.sweep and nest.sweep.target:
                index = index.substitute({nest.sweep.target: nest.sweep.row})
                value = f"{_REDUCTIONS[nest.sweep.kind]}({value} for {self._ranges([nest.sweep.along])} that land here)"
            elif nest.sweep:
                value = f"the running sum of {value} along {self._atom(nest.sweep.along)}"
            self.lines.append(f"{inside}{self._region(store.region)}[{self._index(index)}] = {value}")

    def _name_shared_parts(self, nest: Nest, indent: str) -> None:
        """Or the text could grow exponentially."""
        values = [store.value for store in nest.stores]
        uses = Counter([*values, *(arg for part in x.walk(values) for arg in part.args)])

        def visit(part: Expr) -> None:
            if part not in self.known and part.args:
                for arg in part.args:
                    visit(arg)
                if uses[part] > 1:
                    text, self.known[part] = self._value(part, is_whole=True), f"v{len(self.known)}"
                    self.lines.append(f"{indent}{self.known[part]} = {text}")

        for value in values:
            visit(value)

    def _region(self, region: Region) -> str:
        usual = f"{'constant' if region.data is not None else 't'}{len(self.regions)}"
        return self.regions.setdefault(region.buffer, self.given.get(region, usual))

    def _ranges(self, axes: Sequence[Var]) -> str:
        return ", ".join(f"{self._atom(axis)} < {axis.size}" for axis in axes)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Loaded):
            return self._value(atom.expr)
        if isinstance(atom, Digit):
            text = f"({self._index(atom.of)})" if len(atom.of.terms) > 1 or atom.of.constant else self._index(atom.of)
            text += f" // {atom.divisor}" if atom.divisor != 1 else ""
            return f"({text} % {atom.modulus})" if atom.modulus else f"({text})"
        assert isinstance(atom, Var)
        count = len(self.vars)
        usual = _LETTERS[count] if count < len(_LETTERS) else f"i{count}"
        return self.counters.get(atom) or self.vars.setdefault(atom, usual)

    def _index(self, index: Index) -> str:
        parts = [self._atom(atom) + (f" * {scale}" if scale != 1 else "") for atom, scale in index.terms.items()]
        parts += [str(index.constant)] if index.constant or not parts else []
        return " + ".join(parts).replace("+ -", "- ")

    def _value(self, expr: Expr, is_whole: bool = False) -> str:
        """What is not the whole of its expression stands in parentheses, if it has an operator."""
        if expr in self.known or expr.op == "accumulator":
            return self.known.get(expr, "total")
        if expr.op == "constant":
            return str(np.frombuffer(expr.data, expr.dtype)[0])
        if expr.op == "load" and expr.index:
            return f"{self._region(expr.data)}[{self._index(expr.index)}]"
        if expr.op == "reduce":
            kind, over = expr.data
            return f"{_REDUCTIONS[kind]}({self._value(expr.args[0], True)} for {self._ranges(over)})"
        if expr.index:
            text = f"0 <= {self._index(expr.index)} < {expr.data}" if expr.op == "within" else self._index(expr.index)
        elif expr.op in ("select", "branch"):
            condition, if_true, if_false = map(self._value, expr.args)
            text = f"{if_true} if {condition} else {if_false}"
        elif expr.op in _INFIX:
            text = f" {_INFIX[expr.op]} ".join(map(self._value, expr.args))
        else:
            function = dtype_name(expr.dtype) if expr.op == "cast" else expr.op
            return f"{function}({', '.join(self._value(arg, True) for arg in expr.args)})"
        return text if is_whole else f"({text})"
