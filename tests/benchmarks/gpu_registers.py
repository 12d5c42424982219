"""Compiles the workloads' training steps for NVIDIA and AMD, and reports on their products' registers and loads.

    python tests/benchmarks/gpu_registers.py [NAME ...]

It needs no GPU. It needs clang, libclc (Debian's `libclc-14`), and `ptxas` from the CUDA toolkit. A tile's loads *issue
together* if no wait for memory, and no branch, stands between the first and the last of them.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from support.large_gpu import WORKLOADS, compiled_for_gpu, workload

LIBCLC = Path("/usr/lib/clc")
HEAVY = ("contraction", "attention")


def assembly(source, target, *flags):
    link = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", LIBCLC / f"{target}.bc"]
    command = ["clang", "-x", "cl", "-cl-std=CL1.2", "-w", "-O3", "-S", "-target", target, *link, *flags]
    return subprocess.run([*command, "-o-", "-"], input=source, text=True, stdout=subprocess.PIPE, check=True).stdout


def loads_together(body, barrier, load, wait):
    """How many loads for the next block, which follow the loop's barrier, issue before anything waits."""
    after = re.split(barrier, body, maxsplit=1)[-1]
    run = re.split(wait, after[found.start() :], maxsplit=1)[0] if (found := re.search(load, after)) else ""
    return len(re.findall(load, run))


def for_nvidia(source):
    """By kernel: its registers, the bytes that it spills or keeps on a stack, and how many loads issue together."""
    ptx = assembly(source, "nvptx64--nvidiacl", "-march=sm_80", "-Xclang", "-target-feature", "-Xclang", "+ptx70")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        done = subprocess.run(["ptxas", "-v", "-arch=sm_90", "k.ptx"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    bodies = dict(re.findall(r"\.entry (\w+)\((.*?)^}", ptx, re.S | re.M))
    marks = r"bar\.sync", r"ld\.global", r"st\.shared|\bbra\b"
    return {
        name: (int(registers), int(stack), loads_together(bodies[name], *marks))
        for name, stack, registers in re.findall(pattern, done.stderr, re.S)
    }


def for_amd(source):
    text = assembly(source, "amdgcn--amdhsa", "-mcpu=gfx90a", "-nogpulib")
    pattern = r"^(\w+):\s+; @\1\n(.*?); NumVgprs: (\d+).*?; ScratchSize: (\d+)"
    marks = r"s_barrier", r"global_load", r"vmcnt|s_cbranch"
    return {
        name: (int(registers), int(scratch), loads_together(body, *marks))
        for name, body, registers, scratch in re.findall(pattern, text, re.S | re.M)
    }


def main():
    print(
        "| Workload | For | Products | Most registers | That spill | Whose loads are split |\n|---|---|--:|--:|---|---|"
    )
    faults = 0
    for name in sys.argv[1:] or WORKLOADS:
        compiled = compiled_for_gpu(workload(name), training=True)
        loads = {name: len(re.findall(r"^ *held\d+ = ", source, re.M)) for source, name in compiled.names.items()}
        for maker, report in (("NVIDIA", for_nvidia), ("AMD", for_amd)):
            found = {kernel: row for kernel, row in report(compiled.source()).items() if kernel.startswith(HEAVY)}
            spilling = [kernel for kernel, (_, spilt, _) in found.items() if spilt]
            split = [
                f"{kernel} ({row[2]} of {loads[kernel]})" for kernel, row in found.items() if row[2] < loads[kernel]
            ]
            most = max(registers for registers, _, _ in found.values())
            cells = [name, maker, len(found), most, ", ".join(spilling) or "none", ", ".join(split) or "none"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            faults += len(spilling) + len(split)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
