"""The basic primitives, by family. Each has a function that emits it, whose callers have checked the arguments."""

from tfl.engine.program.elementwise import in_float32 as in_float32
from tfl.engine.program.primitives import functions  # noqa: F401  `elementwise` emits these by name.
from tfl.engine.program.primitives.movement import *  # noqa: F403
from tfl.engine.program.primitives.reductions import *  # noqa: F403
