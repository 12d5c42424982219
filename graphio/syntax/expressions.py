"""The expression language. Python's parser reads it; nothing here evaluates it."""

from __future__ import annotations

import ast
import bisect
import itertools
import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

from tfl.graphio.diagnostics import Location, SourceFile, TflError
from tfl.graphio.limits import MAX_NESTING, MAX_OPERATOR_CHAIN
from tfl.graphio.syntax.quote_hints import quoting_help
from tfl.graphio.syntax.tree import Scalar

OPTIMIZER_NAME = re.compile(r"train/optimizer(_([2-9]|[1-9]\d{1,3}))?")  # Of the first phase, or a later one.


@dataclass(slots=True)
class Literal:
    value: Any  # A number, boolean, string, None, `...`, or nested lists of numbers.
    location: Location


@dataclass(slots=True)
class Text(Literal):
    """A string for a parameter that takes only text, which the long form therefore need not mark."""


@dataclass(slots=True)
class Name:
    text: str
    location: Location


@dataclass(slots=True)
class Call:
    function: str
    args: list[Expression]
    keywords: dict[str, Expression]
    location: Location
    operator: bool = False  # Written as `a + b` or `a[i]`, which no block can redefine.


@dataclass(slots=True)
class ListOf:
    items: list[Expression]
    location: Location


@dataclass(slots=True)
class Slice:
    bounds: list[Expression]  # Start, stop and step.
    location: Location


@dataclass(slots=True)
class Conditional:
    condition: Expression
    if_true: Expression
    if_false: Expression
    location: Location


@dataclass(slots=True)
class Comprehension:
    element: Expression
    names: list[str]
    over: Expression
    condition: Expression | None
    location: Location


Expression = Literal | Name | Call | ListOf | Slice | Conditional | Comprehension

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floordiv",
    ast.Mod: "floormod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "logical_and",
    ast.BitOr: "logical_or",
    ast.USub: "negative",
    ast.Invert: "logical_not",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
KEYWORD_VALUES = {
    **dict.fromkeys(("true", "TRUE"), True),
    **dict.fromkeys(("false", "FALSE"), False),
    **dict.fromkeys(("null", "Null", "NULL")),
}
# These yield to a node of the same name.
NAMED_NUMBERS = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan, "pi": math.pi}

_LOGIC_HELP = "write (a) & (b), (a) | (b) or ~(a)"
_REFUSED: dict[type[ast.AST], tuple[str, str | None]] = {
    ast.BoolOp: ("`and` and `or` do not work on tensors", _LOGIC_HELP),
    ast.Not: ("`not` does not work on tensors", _LOGIC_HELP),
    ast.BitXor: ("^ is not an operator", "write ** for a power, or logical_xor(a, b)"),
    ast.Is: ("`is` is not an operator", "write =="),
    ast.IsNot: ("`is not` is not an operator", "write !="),
    ast.Attribute: ("a dot can only join the parts of a name", "ops are plain functions, such as transpose(x)"),
}
_LEADING_ZEROS = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(?<![\w.])(?<![eE][-+])0+(?=\d)""")


def parse_expression(scalar: Scalar) -> Expression:
    return _Parser(scalar).parse()


def parse_argument(text: str, origin: str) -> Expression:
    """An expression from the command line. `origin` stands in for the file's name in errors."""
    return parse_expression(Scalar(text, text, Location(SourceFile(origin, text), 1, 1, len(text))))


class _Parser:
    def __init__(self, scalar: Scalar) -> None:
        self.scalar = scalar
        self.text = scalar.text.strip()
        at = scalar.location
        self.verbatim = at.width == len(self.text) + 2 * scalar.quoted and "\n" not in self.text

    def parse(self) -> Expression:
        if self.text.isidentifier() and self.text not in ("True", "False", "None"):
            return self._name(self.text, self._locate(0, len(self.text)))
        # Python takes `010` for a mistake; here it is ten. Blanks keep the columns in place.
        code = _LEADING_ZEROS.sub(lambda match: match[1] or " " * len(match[0]), self.text)
        if "\n" in code or "\r" in code or code.startswith(" "):
            code = re.sub(r"""("[^"]*"|'[^']*')|#.*|[\r\n]""", lambda match: match[1] or " " * len(match[0]), code)
        self.indent = len(code) - len(code.lstrip())
        self.code = code.lstrip()
        # The parser counts bytes.
        sizes = () if self.code.isascii() else (len(character.encode(errors="replace")) for character in self.code)
        self.byte_offsets = list(itertools.accumulate(sizes))
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.code, mode="eval")
        except SyntaxError as error:
            raise self._syntax_error(error) from None
        except (RecursionError, MemoryError):
            raise self._too_deep() from None
        except ValueError as error:
            raise TflError(f"cannot read this expression: {error}", self.scalar.location, code="syntax") from None
        return self._convert(tree.body, 0, 0)

    def _syntax_error(self, error: SyntaxError) -> TflError:
        if "too many nested" in error.msg:
            return self._too_deep()
        at = self.scalar.location
        line = at.source.line(at.line)
        cut_short = not self.scalar.quoted and line[: at.column - 1].rstrip().endswith(("[", ","))
        cut_short = cut_short or (" #" in line[at.column :] and "string" in error.msg)
        help = quoting_help(line) if cut_short else None
        if not help and re.search(r"[A-Za-z_]\w*\.\d|\b(lambda|in|is|from|global|class|pass|return)\b", self.text):
            help = 'reach a name that is no identifier, or is a Python keyword, with node("NAME")'
        offset = min(max((error.offset or 1) - 1, 0), max(len(self.text) - 1, 0))
        cause = re.sub(r" \(detected at line \d+\)", "", error.msg) if self.text else "it is empty"
        help = help or "expressions are written as in Python, such as relu(x @ w + b)"
        return TflError(f"cannot read this expression: {cause}", self._locate(offset, offset + 1), help, "syntax")

    def _too_deep(self) -> TflError:
        message = (
            f"this expression is past the limit of {MAX_NESTING} levels of nesting "
            f"or {MAX_OPERATOR_CHAIN:,} operators in a row"
        )
        return TflError(message, self.scalar.location, "split it into several nodes, or use add_n", "limit")

    def _locate(self, start: int, end: int) -> Location:
        at = self.scalar.location
        if self.verbatim:
            return Location(at.source, at.line, at.column + self.scalar.quoted + start, end - start)
        # Folding or escapes moved the characters, so look for the piece near the scalar's start.
        piece = self.text[start : min(end, start + 40)].partition("\n")[0]
        for number in range(at.line, at.line + (1 if at.width else 20)):
            found = at.source.line(number).find(piece, at.column - 1 if number == at.line else 0)
            if found >= 0 and piece:
                return Location(at.source, number, found + 1, end - start)
        return at

    def _span(self, node: ast.expr | ast.keyword) -> tuple[int, int]:
        start, end = node.col_offset, node.end_col_offset or node.col_offset
        if self.byte_offsets:
            start, end = (bisect.bisect_right(self.byte_offsets, offset) for offset in (start, end))
        return start + self.indent, end + self.indent

    def _name(self, text: str, location: Location) -> Expression:
        return Literal(KEYWORD_VALUES[text], location) if text in KEYWORD_VALUES else Name(text, location)

    def _dotted(self, node: ast.expr) -> str | None:
        """The text of `a` or `a.b.c`, spelled as in the file: Python would normalise its letters."""
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        start, end = self._span(node)
        return re.sub(r"[\s()]", "", self.text[start:end]) if isinstance(root, ast.Name) else None

    def _keyword(self, keyword: ast.keyword) -> str:
        start, end = self._span(keyword)
        return self.text[start:end].partition("=")[0].strip() if self.byte_offsets else keyword.arg or ""

    def _convert(self, node: ast.expr, depth: int, chain: int) -> Expression:
        if depth > MAX_NESTING or chain > MAX_OPERATOR_CHAIN:
            raise self._too_deep()
        at = self._locate(*self._span(node))

        def inner(child: ast.expr | None) -> Expression:
            return Literal(None, at) if child is None else self._convert(child, depth + 1, chain)

        match node:
            case ast.Constant(value) if not isinstance(value, bytes | complex):
                return _constant(value, at)
            case ast.Name() | ast.Attribute() if name := self._dotted(node):
                return self._name(name, at)
            case ast.BinOp():
                links = []  # In a loop, since a long sum nests deeper than Python's stack.
                while isinstance(node, ast.BinOp):
                    links.append(node)
                    node = node.left
                result = self._convert(node, depth, chain + len(links))
                for link in reversed(links):
                    result = self._operator(link.op, [result, inner(link.right)], self._locate(*self._span(link)))
                return result
            case ast.UnaryOp(ast.UAdd(), operand):
                return inner(operand)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)) if not isinstance(value, bool):
                return _constant(-value, at)
            case ast.UnaryOp(operator, operand):
                return self._operator(operator, [inner(operand)], at)
            case ast.Compare(left, [operator], [right]):
                return self._operator(operator, [inner(left), inner(right)], at)
            case ast.Compare():
                raise TflError("comparisons cannot be chained", at, "write (a < b) & (b < c)", "syntax")
            case ast.List(elements) | ast.Tuple(elements):
                return ListOf([inner(element) for element in elements], at)
            case ast.Call(function, args, keywords) if name := self._dotted(function):
                named = {self._keyword(keyword): inner(keyword.value) for keyword in keywords if keyword.arg}
                if len(named) < len(keywords):
                    raise TflError("each keyword argument must be given once, by name", at, code="syntax")
                return _call(name, [inner(arg) for arg in args], named, at)
            case ast.Subscript(value, key):
                keys = key.elts if isinstance(key, ast.Tuple) else [key]
                return Call("index", [inner(value), *map(inner, keys)], {}, at, operator=True)
            case ast.Slice(lower, upper, step):
                return Slice([inner(lower), inner(upper), inner(step)], at)
            case ast.IfExp(test, body, orelse):
                return Conditional(inner(test), inner(body), inner(orelse), at)
            case ast.ListComp(element, [ast.comprehension(target, over, [] | [_] as conditions)]):
                targets = target.elts if isinstance(target, ast.Tuple) else [target]
                names = [name for name in map(self._dotted, targets) if name]
                if len(names) == len(targets):
                    condition = inner(conditions[0]) if conditions else None
                    return Comprehension(inner(element), names, inner(over), condition, at)
        raise _refusal(node.func if isinstance(node, ast.Call) else node, at)

    def _operator(self, operator: ast.AST, args: list[Expression], at: Location) -> Expression:
        if type(operator) not in OPERATORS:
            raise _refusal(operator, at)
        return Call(OPERATORS[type(operator)], args, {}, at, operator=True)


def _constant(value: Any, at: Location) -> Literal:
    if isinstance(value, int) and value.bit_length() > 1024:
        raise TflError("this integer is too large for any type", at, code="type")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise TflError("this text is not valid Unicode", at, "write the character itself, or as \\U0001F600", "syntax")
    return Literal(value, at)


def _call(function: str, args: list[Expression], keywords: dict[str, Expression], at: Location) -> Expression:
    if function != "node":
        after = {"after": _with_optimizer_names(keywords["after"])} if "after" in keywords else {}
        return Call(function, args, keywords | after, at)
    match args:
        case [Literal(str() as name) | Name(name)] if not keywords:
            return Name(name, at)
    raise TflError("node takes one name in quotes", at, 'write node("conv1/Relu")', "syntax")


def _with_optimizer_names(expression: Expression) -> Expression:
    """In `after`, `train/optimizer` is a name and no division."""
    match expression:
        case ListOf(items, at):
            return ListOf([_with_optimizer_names(item) for item in items], at)
        case Call("divide", [Name(a), Name(b)], _, at, True) if OPTIMIZER_NAME.fullmatch(f"{a}/{b}"):
            return Name(f"{a}/{b}", at)
    return expression


def _refusal(node: ast.AST, at: Location) -> TflError:
    default = ("this is not part of the expression language", "use ops, operators, lists and indexing")
    message, help = _REFUSED.get(type(node), default)
    return TflError(message, at, help, "syntax")
