"""Makes an op of what a plugin gives: a numpy function, and optionally a type rule, a gradient and OpenCL source."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tfl.engine.ops.arguments import CONVERTERS, to_tensor
from tfl.engine.ops.kernels import guarded
from tfl.engine.ops.registry import ALIASES, OPS, Op, find_op
from tfl.engine.program import primitives as p
from tfl.engine.program.calls import HOST, Callee, call
from tfl.engine.program.dims import NotKnownYet, Shape, fix_sizes
from tfl.engine.program.dtypes import DType, dtype_called
from tfl.engine.program.elementwise import broadcast_shape, same_type, settle
from tfl.engine.program.errors import OpError, require
from tfl.engine.program.ir import Tensor
from tfl.graphio.diagnostics import TflError

FAMILY = "Plugins"
_SETTING_KINDS = {bool: "bool", int: "int", float: "float", str: "str", tuple: "Ints"}


class TensorType(NamedTuple):
    """While a graph is only checked, a named size such as `batch` is a symbol that has an integer's arithmetic."""

    dtype: DType
    shape: Shape


def define_op(
    function: Callable[..., Any],
    types: Callable[..., Any] | None,
    gradient: Callable[..., Any] | None,
    opencl: str | None,
) -> None:
    name, parameters = function.__name__, inspect.signature(function).parameters.values()
    if name in OPS or name in ALIASES:
        raise TflError(
            f"there is an op called {name} already", help="to replace its kernel, use @kernel", code="plugin"
        )
    operands = [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
    defaults = function.__kwdefaults__ or {}

    def emit(**arguments: Any) -> Tensor:
        inputs, settings = [arguments.pop(operand) for operand in operands], defaults | arguments
        inputs = [settle(x) for x in (inputs if types else same_type(*inputs))]
        fix_sizes([*(size for x in inputs for size in x.shape), *settings.values()])  # A plugin expects numbers.
        like = _result_type(types, inputs, settings) if types else Tensor(inputs[0].dtype, broadcast_shape(inputs))
        inputs = inputs if types else [p.broadcast(x, like.shape) for x in inputs]
        kernels = {
            kind: guarded(name, functools.partial(kernel, **settings), like, kind == HOST)
            for kind, kernel in ({HOST: function} | OPS[name].kernels).items()
        }
        macros = {key.upper(): value for key, value in settings.items() if type(value) in (bool, int, float)}
        macros |= {
            f"{key.upper()}_{i}": n for key, x in zip(operands, inputs, strict=True) for i, n in enumerate(x.shape)
        }
        (result,) = call(Callee(name, kernels, opencl, macros), inputs, [like])
        return p.composite(f"plugin:{name}", result, inputs, functools.partial(_gradients, name, gradient, settings))

    emit.__doc__ = function.__doc__
    emit.__signature__ = inspect.Signature([_annotated(parameter) for parameter in parameters])  # type: ignore[attr-defined]
    OPS[name] = Op(name, emit, FAMILY)


def _annotated(parameter: inspect.Parameter) -> inspect.Parameter:
    if parameter.kind == parameter.KEYWORD_ONLY:
        return parameter.replace(annotation=_SETTING_KINDS.get(type(parameter.default), "Static"))
    return inspect.Parameter(parameter.name, parameter.POSITIONAL_OR_KEYWORD, annotation="Tensor")


@contextlib.contextmanager
def _in_plugin(what: str) -> Iterator[None]:
    try:
        yield
    except (NotKnownYet, OpError):
        raise
    except ValueError as error:
        raise OpError(str(error)) from error
    except Exception as error:
        raise OpError(f"met a fault in {what}: {type(error).__name__}: {error}", code="plugin") from error


def _result_type(types: Callable[..., Any], inputs: Sequence[Tensor], settings: dict[str, Any]) -> Tensor:
    with _in_plugin("its plugin's type rule"):
        dtype, shape = types(*(TensorType(x.dtype, x.shape) for x in inputs), **settings)
        return Tensor(dtype_called(dtype), tuple(shape))


def _gradients(
    name: str, gradient: Callable[..., Any] | None, settings: dict[str, Any], g: Tensor, result: Tensor, *inputs: Tensor
) -> list[Tensor | None]:
    if gradient is None:
        raise OpError(
            f"cannot go through {name}, whose plugin gives no gradient", help="use stop_gradient", code="plugin"
        )
    with _in_plugin(f"the gradient of {name}"):
        found = gradient(g, result, *inputs, **settings)
    found = list(found) if isinstance(found, list | tuple) else [found]
    require(len(found) == len(inputs), f"needs the plugin to give one gradient for each operand of {name}")
    return [None if one is None else to_tensor(one) for one in found]


class Ops:
    """Every op, as a function of tensors, for a plugin's gradient to be written with."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if (op := find_op(name)) is None:
            raise AttributeError(f"there is no op called {name}")

        def apply(*positional: Any, **keywords: Any) -> Any:
            given = {parameter.name: value for parameter, value in zip(op.positional, positional, strict=False)}
            return op.function(**{
                key: value if value is None else CONVERTERS[op.parameter(key).kind](_listed(value), key)
                for key, value in (given | keywords).items()
            })  # fmt: skip

        return apply


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value
