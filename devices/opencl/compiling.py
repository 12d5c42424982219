"""Takes a Program as far as kernels and a plan of memory. What is left is to run them."""

from __future__ import annotations

from typing import NamedTuple

from tfl.devices.opencl.expr import Region
from tfl.devices.opencl.functions import prelude
from tfl.devices.opencl.fusion import fuse, split_steady
from tfl.devices.opencl.lowering import lower, new_home
from tfl.devices.opencl.memory import plan_memory
from tfl.devices.opencl.nests import all_steps, read_by
from tfl.devices.opencl.rewrites import prepare
from tfl.devices.opencl.scheduling import Choose, Scheduler
from tfl.devices.opencl.target import Kernel, Target
from tfl.engine.program.ir import Program, Tensor
from tfl.engine.runtime.device import Lifetimes


class Output(NamedTuple):
    position: int
    tensor: Tensor
    region: Region
    stays: bool


class Compiled:
    def __init__(self, program: Program, lifetimes: Lifetimes, target: Target, choose: Choose | None) -> None:
        program = prepare(program, target)
        # A constant output, such as the status of a step without checks, needs no kernel.
        self.constant_outputs = [tensor.value if tensor.prim == "constant" else None for tensor in program.outputs]
        computed = {i: tensor for i, tensor in enumerate(program.outputs) if tensor.prim != "constant"}
        program = Program(program.inputs, list(computed.values()))
        inputs, outputs = [new_home(t) for t in program.inputs], [new_home(t) for t in program.outputs]
        self.outputs = [
            Output(i, tensor, home.region, i in lifetimes.resident)
            for (i, tensor), home in zip(computed.items(), outputs, strict=True)
        ]
        results = {home.region for home in outputs}

        steady = {inputs[i].region for i in lifetimes.steady}
        setup, steps = split_steady(lower(program, inputs, outputs), steady, results)
        steps = fuse(steps, results)
        setup = fuse(setup, read_by(steps))
        scheduler = Scheduler(target, steady | {region for step in setup for region in step.writes}, choose)
        self.tasks = scheduler.schedule(steps)
        self.setup = scheduler.schedule(setup) + scheduler.setup

        self.kernels = [task for task in all_steps([self.setup, self.tasks]) if isinstance(task, Kernel)]
        self.launches = sum(isinstance(task, Kernel) for task in all_steps([self.tasks]))
        read, set_up_from = read_by([*self.setup, *self.tasks]), read_by(self.setup)
        self.inputs = [(i, home.region) for i, home in enumerate(inputs) if home.region in read]
        self.steady_inputs = [i for i, region in self.inputs if region in set_up_from]
        self.constants = [region for region in read if region.data is not None]
        self.slots = plan_memory(self.setup, self.tasks, results)
        fixed = [*self.constants, *(home.region for home in inputs + outputs)]
        self.peak_bytes = sum(slot.nbytes for slot in set(self.slots.values())) + sum(region.nbytes for region in fixed)
        kinds = {kernel.source: kernel.kind for kernel in self.kernels}
        self.names = {source: f"{kind}_{i}" for i, (source, kind) in enumerate(kinds.items())}

    @property
    def source(self) -> str:
        """The distinct kernels as one program, since each program has a fixed cost."""
        return prelude(self.names) + "\n".join(source.replace("KERNEL", name, 1) for source, name in self.names.items())
