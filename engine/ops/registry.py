"""The table of ops. A function's signature says how each argument is read, and its docstring documents it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, overload

_F = TypeVar("_F", bound=Callable[..., Any])
REQUIRED: Any = inspect.Parameter.empty


class Parameter(NamedTuple):
    name: str
    kind: str  # The annotation without `| None`: a key of the tables in arguments.py.
    default: Any
    nullable: bool


class Op:
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        family: str,
        adapts: bool = False,
        type_of: str | None = None,
        internal: bool = False,
    ) -> None:
        self.name = name
        self.function = function
        self.family = family
        self.adapts = adapts  # On literals it gives a literal, which takes the type of what it meets.
        self.type_of = type_of  # The parameter of which it needs the type and shape, and never the value.
        self.internal = internal  # The expander makes it; users do not call it.
        self.kernels: dict[str, Callable[..., Any]] = {}  # Plugins' own, by kind of device.

    @cached_property
    def _signature(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def _parameters(self, *kinds: object) -> list[Parameter]:
        return [
            Parameter(p.name, p.annotation.removesuffix(" | None"), p.default, p.annotation.endswith(" | None"))
            for p in self._signature
            if p.kind in kinds
        ]

    @cached_property
    def positional(self) -> list[Parameter]:
        return self._parameters(inspect.Parameter.POSITIONAL_OR_KEYWORD)

    @cached_property
    def named(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.positional + self._parameters(inspect.Parameter.KEYWORD_ONLY)}

    @cached_property
    def rest(self) -> Parameter | None:
        """The parameter that takes any further positional arguments."""
        return next(iter(self._parameters(inspect.Parameter.VAR_POSITIONAL)), None)

    @cached_property
    def settings(self) -> Parameter | None:
        """The parameter that takes any further keywords."""
        return next(iter(self._parameters(inspect.Parameter.VAR_KEYWORD)), None)

    def parameter(self, name: str) -> Parameter:
        found = self.named.get(name) or (self.rest if self.rest and name == self.rest.name else self.settings)
        assert found is not None
        return found

    @property
    def doc(self) -> str:
        return " ".join((self.function.__doc__ or "").split())

    @cached_property
    def usage(self) -> str:
        def shown(p: Parameter) -> str:
            return p.name if p.default is REQUIRED else f"{p.name}={_spelled(p)}"

        parts = [*map(shown, self.positional), *([f"{self.rest.name}..."] if self.rest else [])]
        parts += [shown(p) for p in self.named.values() if p not in self.positional]
        return f"{self.name}({', '.join(parts + (['SETTING=...'] if self.settings else []))})"


def _spelled(parameter: Parameter) -> str:
    value = parameter.default
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, tuple):
        return str(value[0] if len(value) == 1 else list(value))
    return repr(value) if parameter.kind == "str" else str(value)


OPS: dict[str, Op] = {}
ALIASES: dict[str, str] = {}


@overload
def op(function: _F, /) -> _F: ...
@overload
def op(*, name: str = "", also: str = "", doc: str = "", **traits: Any) -> Callable[[_F], _F]: ...
def op(function: Any = None, /, *, name: str = "", also: str = "", doc: str = "", **traits: Any) -> Any:
    """Registers a function as an op. A trailing underscore, which avoids a builtin's name, is dropped."""

    def register(function: _F) -> _F:
        op_name, function.__doc__ = name or function.__name__.rstrip("_"), doc or function.__doc__
        OPS[op_name] = Op(op_name, function, getattr(sys.modules[function.__module__], "FAMILY", "Plugins"), **traits)
        if also:
            ALIASES[also] = op_name
        return function

    return register(function) if function else register


def find_op(name: str) -> Op | None:
    """The op that users call by `name`."""
    found = OPS.get(ALIASES.get(name, name))
    return None if found is None or found.internal else found


def public_ops() -> list[Op]:
    return [found for found in OPS.values() if not found.internal]
