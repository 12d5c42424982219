"""`tfl.api`: the Python interface, for using and training models and for writing plugins. All else is internal."""

from tfl.api.sessions import Session, load
from tfl.api.training import train
from tfl.devices.plugins.decorators import device, kernel, op, ops
from tfl.devices.plugins.devices import Device, Instruction
from tfl.engine.ops.plugged import TensorType
from tfl.graphio.diagnostics import TflError

__all__ = [
    "Device",
    "Instruction",
    "Session",
    "TensorType",
    "TflError",
    "device",
    "kernel",
    "load",
    "op",
    "ops",
    "train",
]
