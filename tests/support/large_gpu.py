"""The kernels that tfl would write for a large GPU. Nothing is built or run, so no driver is needed."""

import copy

from support import ROOT, graph_of, machine
from tfl.devices.compiler.kernel_device import KernelDevice, cpu_rates
from tfl.devices.compiler.support import supports
from tfl.devices.compiler.target import Target
from tfl.engine.graph.objective import build_objective
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.tools.synthetic_inputs import generate_inputs
from tfl.engine.training.steps import training_mode

WORKLOADS = ["mlp", "lenet", "resnet", "lstm", "gpt"]
# As NVIDIA's driver describes an H100.
H100 = Target(True, 132, 4, 16, local_bytes=49152, group_size=256, has_double=True)


class _Written(Exception):
    pass


class _OnPaper(KernelDevice):
    memory_bytes = largest_tensor_bytes = 2**36
    rates = cpu_rates(H100)

    def supports(self, instr):
        return supports(instr, True)

    def resident(self, array):
        return array

    def load(self, compiled):
        raise _Written(compiled)


def workload(name):
    return (ROOT / f"tests/benchmarks/graphs/{name}.yaml").read_text()


def compiled_for_gpu(text, training=False):
    graph, devices = graph_of(text), copy.copy(machine("numpy"))
    devices.choice = _OnPaper("opencl", H100, "on paper")
    objective = build_objective(graph) if training else None
    fetches = objective.fetches(0) if training else [graph.names[graph.outputs[0]]]
    mode = training_mode(objective) if training else Mode()
    try:
        Session(graph, devices).prepare(fetches, generate_inputs(graph, fetches, {}, {}, mode, 0), mode)
    except _Written as written:
        return written.args[0]
    raise AssertionError("nothing was compiled")
