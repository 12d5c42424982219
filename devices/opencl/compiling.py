"""Takes a Program as far as kernels and a plan of memory. What is left is to run them."""

from __future__ import annotations

from tfl.devices.opencl.compiled import Compiled, Output
from tfl.devices.opencl.functions import prelude
from tfl.devices.opencl.fusion import fuse, split_steady
from tfl.devices.opencl.lowering import lower, new_home
from tfl.devices.opencl.memory import plan_memory
from tfl.devices.opencl.nests import all_steps, read_by
from tfl.devices.opencl.rewrites import prepare
from tfl.devices.opencl.scheduling import Scheduler
from tfl.devices.opencl.target import Choose, Kernel, Target
from tfl.engine.program.ir import Program
from tfl.engine.runtime.device import Lifetimes


def compile_step(program: Program, lifetimes: Lifetimes, target: Target, choose: Choose | None) -> Compiled:
    program = prepare(program, target)
    constant_outputs = [tensor.value if tensor.prim == "constant" else None for tensor in program.outputs]
    computed = {i: tensor for i, tensor in enumerate(program.outputs) if tensor.prim != "constant"}
    program = Program(program.inputs, list(computed.values()))
    input_homes, output_homes = [new_home(t) for t in program.inputs], [new_home(t) for t in program.outputs]
    outputs = [
        Output(i, tensor.shape, home.region, i in lifetimes.resident)
        for (i, tensor), home in zip(computed.items(), output_homes, strict=True)
    ]
    results = {output.region for output in outputs}

    steady = {input_homes[i].region for i in lifetimes.steady}
    early, steps = split_steady(lower(program, input_homes, output_homes), steady, results)
    steps = fuse(steps, results)
    early = fuse(early, read_by(steps))
    scheduler = Scheduler(target, steady | {region for step in early for region in step.writes}, choose)
    tasks = scheduler.schedule(steps)
    setup = scheduler.schedule(early) + scheduler.setup

    kernels = [task for task in all_steps([setup, tasks]) if isinstance(task, Kernel)]
    kinds = {kernel.source: kernel.kind for kernel in kernels}
    names = {source: f"{kind}_{i}" for i, (source, kind) in enumerate(kinds.items())}
    read, set_up_from = read_by([*setup, *tasks]), read_by(setup)
    inputs = [(i, home.region) for i, home in enumerate(input_homes) if home.region in read]
    constants = [region for region in read if region.data is not None]
    kept = [output.region for output in outputs if output.stays]
    slots, arena = plan_memory(setup, tasks, results, kept if target.is_ticketed else None)
    apart = [*constants, *(home.region for home in input_homes), *results - arena.offsets.keys()]
    return Compiled(
        source=prelude(names) + "\n".join(source.replace("KERNEL", name, 1) for source, name in names.items()),
        names=names,
        kernels=kernels,
        setup=setup,
        tasks=tasks,
        launches=sum(isinstance(task, Kernel) for task in all_steps([tasks])),
        inputs=inputs,
        steady_inputs=[i for i, region in inputs if region in set_up_from],
        constants=constants,
        outputs=outputs,
        constant_outputs=constant_outputs,
        slots=slots,
        arena=arena,
        peak_bytes=arena.nbytes + sum(slot.nbytes for slot in set(slots.values())) + sum(r.nbytes for r in apart),
    )
