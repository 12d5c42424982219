"""Takes a Program as far as kernels and a plan of memory. What is left is to build and run them."""

from __future__ import annotations

from typing import NamedTuple

from tfl.devices.compiler.compiled import Compiled, Output
from tfl.devices.compiler.launches import as_launches
from tfl.devices.compiler.layout import lay_out, mark_waits
from tfl.devices.compiler.loops.calls import Statement
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.fusion import fuse, split_steady
from tfl.devices.compiler.loops.in_place import InPlace, update_in_place
from tfl.devices.compiler.loops.nest_builder import build_nests, new_home
from tfl.devices.compiler.loops.nests import all_statements, read_by
from tfl.devices.compiler.memory import plan_memory
from tfl.devices.compiler.recomputation import with_recomputation
from tfl.devices.compiler.rewrites import rewrite_for_schedules
from tfl.devices.compiler.schedules.scheduler import Scheduler, read_both_ways
from tfl.devices.compiler.target import Choose, Kernel, Target
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Program
from tfl.engine.program.open_sizes import (
    typical,
)
from tfl.engine.runtime.device import Lifetimes

# Bytes of one variable, and of all together, from which writing in place repays Python's work on it.
_LEAST_IN_PLACE, _LEAST_COMMIT = 2**16, 2**22


class Loops(NamedTuple):
    """A step as fused nests."""

    inputs: list[Region]
    outputs: list[Output]
    constant_outputs: list[Array | None]
    setup: list[Statement]  # What needs only constants and steady inputs.
    statements: list[Statement]


def build_loops(program: Program, lifetimes: Lifetimes, target: Target) -> Loops:
    program = rewrite_for_schedules(program, lifetimes, target)
    constant_outputs = [tensor.value if tensor.prim == "constant" else None for tensor in program.outputs]
    computed = {i: tensor for i, tensor in enumerate(program.outputs) if tensor.prim != "constant"}
    program = Program(program.inputs, list(computed.values()))
    input_homes, output_homes = [new_home(t) for t in program.inputs], [new_home(t) for t in program.outputs]
    outputs = [
        Output(i, tensor.shape, home.region, i in lifetimes.resident and not home.region.is_open)
        for (i, tensor), home in zip(computed.items(), output_homes, strict=True)
    ]
    inputs, results = [home.region for home in input_homes], {output.region for output in outputs}
    steady = {inputs[i] for i in lifetimes.steady}
    setup, statements = split_steady(build_nests(program, input_homes, output_homes), steady, results)
    statements = fuse(statements, results)
    return Loops(inputs, outputs, constant_outputs, fuse(setup, read_by(statements)), statements)


def _with_commit(loops: Loops, lifetimes: Lifetimes, target: Target) -> InPlace:
    wanted = {
        output.region: loops.inputs[lifetimes.replaces[output.position]]
        for output in loops.outputs
        if output.stays and output.position in lifetimes.replaces and output.region.nbytes >= _LEAST_IN_PLACE
    }
    if not target.runs_in_process or sum(region.nbytes for region in wanted) < _LEAST_COMMIT:
        return InPlace(loops.statements, [], {})
    return update_in_place(loops.statements, wanted, [output.region for output in loops.outputs if not output.stays])


def compile_step(
    program: Program,
    lifetimes: Lifetimes,
    target: Target,
    choose: Choose | None,
    is_trial: bool = False,
    most_bytes: int | None = None,
) -> Compiled:
    """In a tuner's trial, each kernel must be timed by itself. To stay within `most_bytes`, some run twice."""
    loops = build_loops(program, lifetimes, target)
    steady = {loops.inputs[i] for i in lifetimes.steady} | {region for early in loops.setup for region in early.writes}
    scheduler = Scheduler(target, steady, choose)
    scheduler.never_prepacked = read_both_ways(loops.statements, steady)
    statements, last_statements, overwrites = _with_commit(loops, lifetimes, target)
    outputs = [output for output in loops.outputs if output.region not in overwrites]
    commands, commit = scheduler.schedule(statements), scheduler.schedule(last_statements)
    setup = scheduler.schedule(loops.setup) + scheduler.setup
    lasting = {*loops.inputs, *(region for command in setup for region in command.writes)}
    room = None if most_bytes is None else most_bytes - sum(region.nbytes for region in lasting)
    commands, commit = with_recomputation(commands, commit, {o.region for o in outputs}, set(loops.inputs), room)
    if target.language == "opencl":
        setup, commands = (as_launches(part, target, may_share=not is_trial) for part in (setup, commands))

    whole = [*commands, *commit]
    kernels = [command for command in all_statements([setup, whole]) if isinstance(command, Kernel)]
    kinds = {kernel.source: kernel.kind for kernel in kernels}
    read, set_up_from = read_by([*setup, *whole]) | dict.fromkeys(overwrites.values()), read_by(setup)
    inputs = [(i, region) for i, region in enumerate(loops.inputs) if region in read]
    constants = [region for region in read if region.data is not None]
    results = {*(output.region for output in outputs), *overwrites.values()}
    kept = [output.region for output in outputs if output.stays]
    slots, arena = plan_memory(setup, whole, results, kept if target.runs_in_process else None)
    layout = None
    if target.runs_in_process:
        given = [region for _, region in inputs] + [output.region for output in outputs if not output.stays]
        layout = lay_out(setup, whole, given, constants, slots, arena)
        for part in (setup, commands, commit):
            mark_waits(part, slots, arena)
    apart = {*constants, *loops.inputs, *results - arena.offsets.keys()}
    return Compiled(
        target=target,
        names={source: f"{kind}_{i}" for i, (source, kind) in enumerate(kinds.items())},
        kernels=kernels,
        setup=setup,
        commands=commands,
        commit=commit,
        launches=sum(isinstance(command, Kernel) for command in all_statements([whole])),
        inputs=inputs,
        unchanging=frozenset(lifetimes.steady),
        steady_inputs=[i for i, region in inputs if region in set_up_from],
        constants=constants,
        outputs=outputs,
        overwrites={o.position: lifetimes.replaces[o.position] for o in loops.outputs if o.region in overwrites},
        constant_outputs=loops.constant_outputs,
        slots=slots,
        arena=arena,
        layout=layout,
        peak_bytes=arena.nbytes
        + sum(slot.nbytes for slot in set(slots.values()))
        + sum(typical(r.nbytes) for r in apart),
    )
