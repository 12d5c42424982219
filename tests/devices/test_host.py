"""The limits of the host, and the flags that its C compiler gets."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import program, tfl_process
from tfl.devices.cpu import toolchain
from tfl.devices.host import cores

GROUPS = {
    "systemd": (
        "0::/user.slice/job.scope",
        {
            "user.slice/cpu.max": "250000 100000",
            "user.slice/memory.max": "max",
            "user.slice/job.scope/cpu.max": "max 100000",
            "user.slice/job.scope/memory.max": "5000000",
            "other.slice/memory.max": "1",
        },
    ),
    "slurm": (
        "5:memory:/slurm/job_1/step_0\n3:cpu,cpuacct:/slurm/job_1\n2:pids:/other\n0::/",
        {
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/slurm/job_1/cpu.cfs_quota_us": "300000",
            "cpu/slurm/job_1/cpu.cfs_period_us": "100000",
            "memory/slurm/job_1/memory.limit_in_bytes": "5000000",
            "memory/slurm/job_1/step_0/memory.limit_in_bytes": "9223372036854771712",
            "memory/other/memory.limit_in_bytes": "1",
        },
    ),
    "container": ("0::/docker/unseen", {"cpu.max": "300000 100000", "memory.max": "5000000"}),
}
ROUNDING = "nodes:\n  x: placeholder(float32, [35])\n  y: where(is_nan(x), 7, exp(x) + round(x))\noutputs: [y]"
X = np.resize(np.float32([0.3, 1.5, 2.6, -0.7, np.nan, np.inf, -np.inf]), 35)
UNSAFE = ["-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations"]


@pytest.mark.parametrize("manager", GROUPS)
def test_the_limits_of_every_enclosing_control_group_count(folder, monkeypatch, manager):
    memberships, files = GROUPS[manager]
    for name, text in {"own": memberships, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_OWN_GROUPS", folder / "own")
    monkeypatch.setattr(cores, "_GROUP_TREE", folder)
    monkeypatch.setattr(cores, "allowed_cores", lambda: range(64))
    monkeypatch.setattr(cores, "_core_quotas", cores._core_quotas.__wrapped__)
    assert (cores.usable_cores(), cores.host_memory_bytes.__wrapped__()) == (3, 5_000_000)


def script(name, text):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)
    return str(Path(name).absolute())


def test_a_compiler_on_arm_builds_for_the_processor_if_it_can(folder, monkeypatch):
    monkeypatch.setattr(toolchain.platform, "machine", lambda: "aarch64")
    new, old = script("new", "true"), script("old", 'case "$*" in *native*) exit 1;; esac')
    assert "-mcpu=native" in toolchain.toolchain_of(new).command
    assert "-mcpu=native" not in toolchain.toolchain_of(old).command + toolchain.toolchain_of(new, "-mcpu=x").command


def assert_right():
    np.testing.assert_allclose(np.load("y.npy"), np.where(np.isnan(X), 7, np.exp(X) + np.round(X)), 1e-6)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_cpu_device_leaves_fast_math_out_or_refuses_it(folder, compiler):
    np.save("x.npy", X)
    Path("g.yaml").write_text(ROUNDING)
    command = ["run", "g.yaml", "--device", "cpu", "--feed", "x=@x.npy", "-o", "y.npy"]
    assert tfl_process(*command, env={"CC": " ".join([program(compiler), *UNSAFE])}).code == 0
    assert_right()
    hidden = tfl_process(*command, env={"CC": script("cc", f'exec {compiler} "$@" -ffast-math')})
    assert hidden.code == 1 and "needs IEEE arithmetic" in hidden.err


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_compiled_model_does_not_build_under_fast_math(tfl, compiler):
    assert tfl("compile", "g.yaml", "-o", "m.c", graph=ROUNDING).code == 0
    for flags in [*UNSAFE, "-fassociative-math -fno-signed-zeros -fno-trapping-math", "-freciprocal-math"]:
        done = subprocess.run([program(compiler), *flags.split(), "-fsyntax-only", "m.c"], capture_output=True)
        assert done.returncode and b"-funsafe-math-optimizations" in done.stderr


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_compiled_model_is_right_under_a_flag_that_has_no_macro(tfl, compiler):
    np.save("x.npy", X)
    assert tfl("compile", "g.yaml", "-o", "m.c", "--main", "--target", "none", graph=ROUNDING).code == 0
    subprocess.run([program(compiler), "-O1", "-w", "-fassociative-math", "m.c", "-lm", "-lpthread"], check=True)
    subprocess.run(["./a.out", "x.npy", "y.npy"], check=True)
    assert_right()
