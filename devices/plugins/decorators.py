"""The decorators with which a plugin adds an op, a kernel or a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tfl.devices.plugins.devices import KINDS, REGISTERED, Device
from tfl.engine.ops.plugged import Ops, define_op
from tfl.engine.ops.registry import find_op, public_ops
from tfl.engine.program.calls import HOST
from tfl.graphio.diagnostics import TflError, did_you_mean

_F = TypeVar("_F", bound=Callable[..., Any])
_D = TypeVar("_D", bound=type[Device])
_NOT_PLAIN_FUNCTIONS = ("State", "Control", "Calculus", "Random", "Checks", "Transfers", "Sources")

ops = Ops()


def op(
    types: Callable[..., Any] | None = None, gradient: Callable[..., Any] | None = None, opencl: str | None = None
) -> Callable[[_F], _F]:
    """Makes a function of numpy arrays the op of its name. Its keyword-only parameters are the op's settings."""

    def register(function: _F) -> _F:
        define_op(function, types, gradient, opencl)
        REGISTERED.append(function)
        return function

    return register


def kernel(name: str, device: str = HOST) -> Callable[[_F], _F]:
    """Makes a function compute the op `name` on numpy, or on a plugin's kind of device."""
    found = find_op(name)
    if found is None or found.family in _NOT_PLAIN_FUNCTIONS:
        help = None if found else did_you_mean(name, [known.name for known in public_ops()])
        raise TflError(f"there is no op called {name} that can take a kernel", help=help, code="plugin")
    if device not in (HOST, *KINDS):
        raise TflError(f"a kernel is for numpy or for a plugin's device, not for {device}", code="plugin")

    def register(function: _F) -> _F:
        found.kernels[device] = function
        REGISTERED.append(function)
        return function

    return register


def device(kind: str) -> Callable[[_D], _D]:
    """Makes a subclass of `Device` available as `kind` and `kind:N`."""
    if kind in ("auto", "worker", "numpy", "opencl", *KINDS) or not (
        kind.isascii() and kind.isidentifier() and kind.islower()
    ):
        raise TflError(f"{kind} cannot name a device", help="choose a new word in lower case", code="plugin")

    def register(subclass: _D) -> _D:
        KINDS[kind] = subclass
        REGISTERED.append(subclass)
        return subclass

    return register
