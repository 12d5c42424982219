"""Checks tfl's values on a GPU against PyTorch's, and then times both. It prints a table for docs/performance.md.

    python tests/benchmarks/on_gpu.py [--device opencl:N] [--torch-device cuda] [--allow-cpu] [NAME ...]

PyTorch is eager, in float32 with TF32 off. A time runs from host inputs to a host result, except that the 4,096 matmul
keeps its matrices on the device. It refuses to run unless both devices are GPUs. To try it without one:

    TFL_OPENCL_SCHEDULE=gpu python tests/benchmarks/on_gpu.py --torch-device cpu --allow-cpu
"""

import argparse
import statistics
import sys
import time

import numpy as np
from cases import Tfl, all_cases
from hardware import described, real_device
from peers import Torch

ROUNDS, ROUND_SECONDS = 3, 0.3
BUDGET_SECONDS = 420  # No case starts after this.


def median_ms(step):
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def check(ours, theirs, tolerance):
    """Three steps of each, so that training's updates are checked too."""
    for _ in range(3):
        mine, wanted = np.array(ours()), np.array(theirs())
        np.testing.assert_allclose(mine, wanted, atol=tolerance * np.abs(wanted).max())


def workload_steps(case, device, torch_device):
    ours = Tfl(device).step(case)
    check(ours, Torch(torch_device).step(case, exact=True), 1e-2 if case.training else 1e-4)
    return ours, Torch(torch_device).step(case)


def matmul_steps(side, device, torch_device):
    import torch

    from tfl.devices.discovery import Machine
    from tfl.engine.graph.build import build_graph
    from tfl.engine.runtime.session import Session
    from tfl.graphio.diagnostics import SourceFile
    from tfl.graphio.syntax.document import parse_document

    text = f"""nodes:
      a: variable(random_normal([{side}, {side}]))
      b: variable(random_normal([{side}, {side}]) / {side**0.5})
      row: assign(a, a @ b)[0]"""
    session = Session(build_graph(parse_document(SourceFile("matmul", text))), Machine(device))
    state = {name: torch.tensor(value, device=torch_device) for name, value in session.values().items()}

    def theirs():
        state["a"] = state["a"] @ state["b"]
        return state["a"][0].cpu().numpy()

    def ours():
        return session.run(["row"])["row"]

    check(ours, theirs, 1e-4)
    return ours, theirs


def set_up_torch(device):
    """Gives the name of its hardware."""
    import torch

    from tfl.devices.host.cores import processor_name

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    kind = torch.device(device).type
    backend = getattr(torch, kind, None)
    if backend is None or not backend.is_available():
        sys.exit(f"PyTorch finds no {kind} device. Install its build for CUDA or ROCm, or pass --torch-device.")
    name = backend.get_device_name(device) if hasattr(backend, "get_device_name") else processor_name()
    return f"{device}: {name} (PyTorch {torch.__version__}); kind: {'cpu' if kind == 'cpu' else 'gpu'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="cases whose name holds one")
    parser.add_argument("--device", default="opencl", help="tfl's; the first GPU by default")
    parser.add_argument("--torch-device", default="mps" if sys.platform == "darwin" else "cuda")
    parser.add_argument("--allow-cpu", action="store_true", help="run even if either device is no GPU")
    arguments, began = parser.parse_args(), time.perf_counter()
    if arguments.torch_device.partition(":")[0] == "cpu" and not arguments.allow_cpu:
        sys.exit("PyTorch's device is no GPU. Pass --allow-cpu to time it anyway.")
    device = real_device(arguments.device)
    if device["kind"] != "gpu" and not arguments.allow_cpu:
        sys.exit(f"tfl's device is no GPU, but {described(device)}. See `tfl devices`, or pass --allow-cpu.")
    torch_hardware = set_up_torch(arguments.torch_device)
    cases = {c.name: (workload_steps, c) for c in all_cases() if c.group == "workloads"}
    cases["matmul 4096"] = (matmul_steps, 4096)
    cases |= {c.name: (workload_steps, c) for c in all_cases() if c.model == "attention"}
    speeds, failures = {}, []
    print(f"| ms | tfl on {described(device)} | PyTorch on {torch_hardware} | speed |\n|---|--:|--:|--:|")
    for name, (steps_of, case) in cases.items():
        if arguments.names and not any(part in name for part in arguments.names):
            continue
        if time.perf_counter() - began > BUDGET_SECONDS:
            print(f"| {name} | out of time | | |")
            continue
        try:
            steps = steps_of(case, device["device"], arguments.torch_device)
        except Exception as error:  # Time on a GPU is scarce, so the other cases still run.
            failures.append(f"{name}: {error}")
            print(f"| {name} | failed | | |", flush=True)
            continue
        ours, theirs = np.min([[median_ms(step) for step in steps] for _ in range(ROUNDS)], axis=0)
        print(f"| {name} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)
        if getattr(case, "group", "") == "workloads":
            speeds[name] = theirs / ours
    if speeds:
        print(f"\nGeometric mean over the workloads: {statistics.geometric_mean(speeds.values()):.2f}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
