"""What the engine asks of a device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType
from tfl.engine.program.ir import Instr, Program
from tfl.engine.program.world import ALONE, World


class Resident:
    """A tensor that stays in a device's memory between steps. It never changes while anything else holds it."""

    dtype: DType
    shape: Shape

    def to_host(self) -> Array:
        raise NotImplementedError  # Not an ABC, whose isinstance is slow enough to show in a small step.

    def viewed(self) -> Array:
        """Like `to_host`, but it may be a read-only view, which then counts as holding this."""
        return self.to_host()

    def patched(self, indices: Array, rows: Array, in_place: bool) -> Stored:
        """With `rows` in place of those at `indices`, when it is seen as a matrix of their width."""
        array = np.array(self.to_host(), order="C")
        array.reshape(-1, rows.shape[1])[indices] = rows
        return array


class Remote(Resident):
    """Stands for a variable that another rank holds."""

    def __init__(self, dtype: DType, shape: Shape, rank: int) -> None:
        self.dtype, self.shape, self.rank = dtype, shape, rank


Stored = Array | Resident


def to_host(value: Stored) -> Array:
    return value.to_host() if isinstance(value, Resident) else value


def viewed(value: Stored) -> Array:
    return value.viewed() if isinstance(value, Resident) else value


class Timing(NamedTuple):
    """One kernel's run. Times are seconds on the clock of `time.perf_counter`."""

    kernel: str
    device: str
    nodes: tuple[str, ...]
    start: float
    end: float
    flops: int = 0
    schedule: str = ""
    tuning_key: str | None = None


class Lifetimes(NamedTuple):
    """What a device may assume about a program's inputs and outputs, by their positions."""

    resident: Collection[int] = ()  # Outputs that may stay on the device. The others come back as arrays.
    steady: Collection[int] = ()  # Inputs that seldom change, and that are unchanged if they are the same object.
    as_written: bool = False  # It may not take another algorithm, such as Winograd's, for the same mathematics.
    replaces: Mapping[int, int] = {}  # Outputs that may take the memory of an input, and that input.


class Footprint(NamedTuple):
    """The bytes that a step needs on its device."""

    total: int
    largest: int  # Of one buffer.


class Executable(ABC):
    kernels: int  # Launches in one run, with each loop's body counted once.
    peak_bytes: int
    overwrites: Mapping[int, int] = {}  # The part of `Lifetimes.replaces` that it has taken up.

    @property
    def launches(self) -> int:
        """In the last run, with a loop's counted in each iteration where the device can tell how many there were."""
        return self.kernels

    def resize(self, sizes: Mapping[str, int]) -> None:  # noqa: B027
        """Gives the program's open dimensions their values for the runs that follow."""

    def footprint(self, sizes: Mapping[str, int]) -> Footprint | None:
        """At these values of the open dimensions. None if every instruction's result has memory of its own."""
        return None

    @abstractmethod
    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        """Runs once, changing none of `inputs`. If given `timings`, adds each kernel's.

        If it `overwrites` anything, the resident results have their values only after `commit`.
        """

    def own(self, value: Stored, is_shared: bool) -> Stored:
        """A value in a form that `commit` may write over. It is a copy if anything else holds the value."""
        raise NotImplementedError

    def commit(self, inputs: Sequence[Stored], results: list[Stored]) -> None:
        """Ends the last `run`, which had these inputs and results. It neither fails nor can be interrupted."""
        raise NotImplementedError


class Rates(NamedTuple):
    """How fast a device is, as far as that can be told without timing it."""

    gflops: float  # In contractions.
    gb_per_s: float  # Through the memory that other instructions read and write.
    instruction_us: float
    segment_us: float
    in_host_memory: bool = True
    takes_all_cores: bool = False


class Device(ABC):
    name: str
    memory_bytes: int
    largest_tensor_bytes: int
    rates: Rates
    hardware_kind = "cpu"  # Or gpu, accelerator or plugin.
    precision = "float32"  # What its products may round their operands to.
    takes_open_sizes = False  # Else it is given a program for each value of them.
    fuses = False  # Some tensors get no memory, so only `compile` can tell whether a program fits.
    calls_apart = False  # Each `call` must come to `compile` as a program by itself.

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def hardware(self) -> str:
        """What really computes, with its driver or compiler."""
        return self.name

    @abstractmethod
    def supports(self, instr: Instr) -> bool:
        """Whether the device has this primitive in these types. What it lacks runs on the host device."""

    def keep(self, array: Array) -> Stored:
        """A variable's value in the form that is quickest to use in step after step."""
        return array

    def send_ahead(self, array: Array) -> None:  # noqa: B027
        """A later step will be fed this very array, unchanged. It may be called while a step runs on another thread."""

    @abstractmethod
    def compile(self, program: Program, lifetimes: Lifetimes) -> Executable: ...

    def has_compiled(self, program: Program, lifetimes: Lifetimes, sizes: Mapping[str, int]) -> bool:
        """Whether `compile` would find its result in the cache."""
        return False

    def tune(self, time_kernels: Callable[[], Sequence[Timing]]) -> int:
        """Searches for faster kernels, and says how many it found. `time_kernels` compiles afresh and times a step."""
        return 0


class Job(NamedTuple):
    """A step that needs a device."""

    program: Program
    lifetimes: Lifetimes
    sizes: Mapping[str, int]  # Of its open dimensions, in the feeds at hand.
    steps: int | None  # About how often it will run. None in a session or a stream, where nobody knows.
    is_repeatable: bool  # The choice may depend on neither the cache nor the clock, so that its bits do not.


class Choice(NamedTuple):
    device: Device
    trial_seconds: float = math.inf  # Once the step has taken this long in all, the job is long after all.


class Devices(ABC):
    """The devices that a session may use."""

    host: Device  # Supports everything.
    world: World = ALONE  # The ranks that a step may be split over.
    replicas: World = ALONE  # Those that each compute a share of a batch.

    @abstractmethod
    def preferred(self, job: Job) -> Choice:
        """The device for the nodes that ask for none."""

    @abstractmethod
    def named(self, name: str) -> Device: ...
