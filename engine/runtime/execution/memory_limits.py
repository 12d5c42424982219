"""Refuses a step that a device cannot hold, and explains an allocation that fails all the same."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from tfl.engine.graph.nodes import error_at
from tfl.engine.program.cost import peak_bytes
from tfl.engine.program.dims import format_shape
from tfl.engine.program.ir import Origin, Program, Tensor, all_instrs
from tfl.engine.program.open_sizes import is_open
from tfl.engine.runtime.device import Device, Footprint
from tfl.graphio.diagnostics import TflError, byte_size

_SMALLER = "use a smaller shape or batch"
# A tensor that is fused away needs no memory. One of this size is still refused, as a slip that would run for hours.
_ENDLESS_ELEMENTS = 10**12
# What OpenCL drivers answer when they have no room. NVIDIA's often gives the last.
_DRIVER_CODES = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE", "OUT_OF_RESOURCES")


def unfused_footprint(program: Program) -> Footprint:
    """On a device that gives every instruction's result memory of its own."""
    peak, maker = peak_bytes(program)
    return Footprint(peak, max((x.nbytes for x in (*program.inputs, *(maker.outputs if maker else ()))), default=0))


def require_room(program: Program, footprint: Footprint, device: Device) -> None:
    is_too_large = footprint.largest > device.largest_tensor_bytes
    if not is_too_large and footprint.total <= device.memory_bytes:
        return
    # A buffer may be a padded or repacked form of a tensor, and so somewhat larger than it.
    stored = [x for x in _all_tensors(program) if not is_open(x.size) and x.nbytes <= footprint.largest]
    culprit = max(stored, key=lambda tensor: tensor.nbytes, default=None)
    need = byte_size(footprint.largest if is_too_large else footprint.total)
    message = f"{_described(culprit)} needs {need} of memory{'' if is_too_large else ' with the rest of the step'}"
    limit = _largest_allowed(device) if is_too_large else f"{device.name} allows {byte_size(device.memory_bytes)}"
    raise error_at(_origin(culprit) if culprit else None, f"{message}, and {limit}", _SMALLER, "memory")


def require_finite_work(program: Program) -> None:
    of_shape = {tensor.shape: tensor for tensor in reversed(_all_tensors(program))}
    largest = max((x for x in reversed(of_shape.values()) if not is_open(x.size)), key=lambda x: x.size, default=None)
    if largest and largest.size >= _ENDLESS_ELEMENTS:
        message = (
            f"{_described(largest)} would need {byte_size(largest.nbytes)} of memory, "
            "and is too large even to compute a part at a time"
        )
        raise error_at(_origin(largest), message, _SMALLER, "memory")


def require_room_for_variable(variable: Origin | None, nbytes: int, device: Device) -> None:
    if not is_open(nbytes) and nbytes > device.largest_tensor_bytes:
        message = f"{f'the variable {variable.name}' if variable else 'a variable'} needs {byte_size(nbytes)} of memory"
        raise error_at(variable, f"{message}, and {_largest_allowed(device)}", "use a smaller shape", "memory")


def _all_tensors(program: Program) -> list[Tensor]:
    return [*program.inputs, *(tensor for instr in all_instrs(program) for tensor in instr.outputs)]


def _origin(tensor: Tensor) -> Origin | None:
    return tensor.producer.origin if tensor.producer else tensor.origin


def _described(tensor: Tensor | None) -> str:
    if tensor is None:
        return "the step"
    return f"{origin.name if (origin := _origin(tensor)) else 'an input'}, of shape {format_shape(tensor.shape)},"


def _largest_allowed(device: Device) -> str:
    is_apart = device.largest_tensor_bytes < device.memory_bytes
    return f"{device.name} allows {byte_size(device.largest_tensor_bytes)}{' in one buffer' * is_apart}"


def lack_of_memory(error: Exception, device: str) -> TflError | None:
    """The error for the user, if `error` says that an allocation failed."""
    code = next((code for code in _DRIVER_CODES if code in str(error)), None)
    if isinstance(error, TflError) or not (
        code or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    ):
        return None
    message = f"{device} ran out of memory" + (f" (its driver says {code})" if code else "")
    return TflError(message, help=f"{_SMALLER}, or stop other programs that use its memory", code="memory")


@contextlib.contextmanager
def allocating_on(device: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explained := lack_of_memory(error, device):
            raise explained from None
        raise
