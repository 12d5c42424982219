"""`tfl show --emit`: a step at each stage of being compiled."""

from __future__ import annotations

from tfl.cli.command_context import Shared
from tfl.devices.compiler.kernel_device import KernelDevice
from tfl.devices.compiler.loops.listing import loops_text
from tfl.devices.compiler.pipeline import build_loops, compile_step
from tfl.devices.compiler.step_cache import lift_constants
from tfl.devices.compiler.support import require_support
from tfl.devices.compiler.target import Target
from tfl.devices.cpu.vector_units import c_target
from tfl.devices.discovery import Machine
from tfl.devices.host.cores import thread_count
from tfl.engine.graph.objective import build_objective
from tfl.engine.model.model import Model
from tfl.engine.program.ir import Origin
from tfl.engine.program.printer import program_text
from tfl.engine.runtime.lowering.step_program import Mode, lower
from tfl.engine.runtime.simplified_step import simplified
from tfl.engine.tools.synthetic_inputs import blank_inputs, dimension_sizes
from tfl.engine.training.steps import training_mode
from tfl.graphio.diagnostics import TflError


def stage_text(shared: Shared, file: str, stage: str, train: bool, unit: str) -> str:
    model = Model(graph := shared.files(file).graph())
    if train:
        objective = build_objective(graph, check_loss=False)
        fetches, mode = objective.all_fetches, training_mode(objective)
    else:
        fetches = [graph.require(name, "--fetch") for name in shared.fetched(graph)]
        mode = Mode(sizes=tuple(dimension_sizes(graph, shared.dims).items()))
    feeds = shared.start(model, "numpy").conformed(shared.feed_values(model))
    feeds |= blank_inputs(graph, fetches, feeds, shared.dims)
    step = simplified(*lower(graph, fetches, feeds, mode), optimize=True, quantize=shared.runtime().weight_format)
    for name, tensor in zip(step.signature.input_names, step.program.inputs, strict=True):
        tensor.origin = Origin(name, name, None)
    if stage == "program":
        return program_text(step.program)
    target = _target(shared.device, unit, shared.precision or "float32")
    require_support(step.program, target.has_double)
    program, lifetimes, _ = lift_constants(step.program, step.variables.lifetimes)
    if stage == "source":
        return compile_step(program, lifetimes, target, None).source()
    loops = build_loops(program, lifetimes, target)
    names = {region: x.origin.name for region, x in zip(loops.inputs, program.inputs, strict=True) if x.origin}
    names |= {output.region: f"result{output.position}" for output in loops.outputs}
    return loops_text(loops.setup, loops.statements, names)


def _target(device: str, unit: str, precision: str) -> Target:
    if device.lower() in ("auto", "cpu"):
        return c_target(unit, thread_count(), precision)
    chosen = Machine(device).choice
    if not isinstance(chosen, KernelDevice):
        raise TflError(
            f"{device} runs the program as it is", help="pass --device cpu or --device opencl", code="device"
        )
    return chosen.target
