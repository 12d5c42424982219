"""Symbolic sizes, on which a graph is checked before it is fed, and what ops ask about any size.

A question that a Sym cannot answer, such as `batch < 3`, raises NotKnownYet, and whatever asked is checked later, once
the graph is fed. A dimension here may be 0.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from tfl.engine.program.open_sizes import current_assumptions, names_in, surely_at_most
from tfl.engine.program.sizes import LONGEST, Formula, Size, exact_quotient, value_of
from tfl.engine.program.sizes import NotKnownYet as NotKnownYet

Shape = tuple[int, ...]


class Sym(Size):
    puts_off = True

    def _put_off(self, *_: object) -> NoReturn:
        raise NotKnownYet

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = _put_off

    @staticmethod
    def quotient(a: int, b: int) -> Any:
        """As it was written, since users read it in shapes."""
        return _formula("//", a, b) if b == 0 or (whole := exact_quotient(a, b)) is None else whole

    @staticmethod
    def remainder(a: int, b: int) -> Any:
        return _formula("%", a, b) if b == 0 or exact_quotient(a, b) is None else 0

    def __repr__(self) -> str:
        return self.spelled(sorted(self.terms, reverse=True))


def symbol(name: str) -> Any:
    return Sym.of({(name,): 1})


def _formula(function: str, a: Any, b: Any) -> Any:
    left, right = (f"({size})" if is_symbolic(size) else size for size in (a, b))
    text = f"{function}({a}, {b})" if function.isalpha() else f"{left} {function} {right}"
    if len(text) > LONGEST:
        raise NotKnownYet
    return Sym.formula(text, function, a, b)


def anonymous(owner: str, axis: int) -> Any:
    """The size of an axis declared `null`. It is shown as `?`."""
    return symbol(f"?<{owner}:{axis}>")


def is_symbolic(size: object) -> bool:
    return isinstance(size, Sym)


def dimension_name(size: object) -> str | None:
    """The name that the user gave this size, if it is one."""
    name = size.name if isinstance(size, Sym) else None
    return name if name and name.isidentifier() else None


def differ(a: int, b: int) -> bool:
    """Whether two sizes are unequal whatever is fed."""
    return is_symbolic(a) == is_symbolic(b) and a != b and not is_symbolic(a - b)


def may_be_same(before: int, after: int) -> bool:
    """Whether a size that a loop's body gives back can be taken for the one that it was given. A symbolic one can
    unless arithmetic has changed it, since two placeholders may name one size differently."""
    if not is_symbolic(before) or before == after:
        return before == after
    name = after.name if isinstance(after, Sym) else "a number"
    return name is not None and (not isinstance(name, Formula) or name.function == "broadcast")


def shapes_differ(a: Shape, b: Shape) -> bool:
    return len(a) != len(b) or any(map(differ, a, b))


def is_negative(size: int) -> bool:
    """Whether a size is negative whatever is fed."""
    return not is_symbolic(size) and size < 0


def at_least(size: int, bound: int) -> int:
    if not is_symbolic(size) and not is_symbolic(bound):
        return bound if surely_at_most(size, bound) else max(size, bound)
    if never_negative(size - bound) or never_negative(bound - size):
        return size if never_negative(size - bound) else bound
    result: int = _formula("max", size, bound)
    return result


def at_most(size: int, bound: int) -> int:
    if not is_symbolic(size) and not is_symbolic(bound):
        return bound if surely_at_most(bound, size) else min(size, bound)
    if never_negative(size - bound) or never_negative(bound - size):
        return bound if never_negative(size - bound) else size
    result: int = _formula("min", size, bound)
    return result


def broadcast_size(a: int, b: int) -> int | None:
    """The size that two sizes broadcast to, or None if they cannot. Either of two open sizes may turn out to be 1."""
    if b == 1:
        return a
    if a == 1:
        return b
    if a == b:
        return a
    if not (is_symbolic(a) and is_symbolic(b)):
        return b if is_symbolic(a) else a if is_symbolic(b) else None
    sizes = {*_broadcast_operands(a), *_broadcast_operands(b)}
    # A table cut to a length, as positions' embeddings are, broadcasts with that length to that length.
    kept = [size for size in sizes if not any(_is_capped(size, other) for other in sizes)]
    result: int = functools.reduce(functools.partial(_formula, "broadcast"), sorted(kept, key=repr))
    return result


def _operands(size: object, function: str) -> tuple[Any, ...]:
    """Empty unless the size is a formula of `function`."""
    name = size.name if isinstance(size, Sym) else None
    return name.operands if isinstance(name, Formula) and name.function == function else ()


def _broadcast_operands(size: Any) -> list[Any]:
    return [leaf for operand in _operands(size, "broadcast") for leaf in _broadcast_operands(operand)] or [size]


def _is_capped(size: int, other: int) -> bool:
    """Whether `size` is the smaller of `other` and a positive number."""
    operands = _operands(size, "min")
    return other in operands and any(not is_symbolic(cap) and cap > 0 for cap in operands)


def never_negative(size: Any) -> bool:
    """Whether a size is 0 or more whatever is fed. A dimension is, and a formula may not be."""
    if not isinstance(size, Sym):
        return bool(size >= 0)
    formulas = [name for names in size.terms for name in names if isinstance(name, Formula)]
    return min(size.terms.values()) > 0 and all(
        (any if name.function == "max" else all)(map(never_negative, name.operands)) for name in formulas
    )


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def multiple_of(size: object, name: str) -> int | None:
    """`k` if the size is `k * name`, or is that broadcast with other sizes."""
    if operands := _operands(size, "broadcast"):
        return multiple_of(operands[0], name) or multiple_of(operands[1], name)
    return size.terms.get((name,)) if isinstance(size, Sym) and len(size.terms) == 1 else None


def resolve(shape: Shape, sizes: Mapping[str, int]) -> Shape:
    """Puts in the named dimensions that are known."""
    return tuple(sizes.get(dimension_name(size) or "", size) for size in shape)


def value_at(size: int, sizes: Mapping[str, int]) -> int:
    """For comparing sizes that are spelled differently. A large prime stands for any dimension that has no value."""
    return value_of(size, defaultdict(lambda: 1009, sizes))


def fix_sizes(sizes: Iterable[object]) -> None:
    """Asks for the step to be traced again, with numbers for the dimensions in any of these that are open."""
    if (names := names_in(sizes)) and (assumptions := current_assumptions()):
        assumptions.fixed.update(names)
        raise NotKnownYet


def format_shape(shape: Iterable[object]) -> str:
    return re.sub(r"\?<.*?:\d+>", "?", f"[{', '.join(map(str, shape))}]")
