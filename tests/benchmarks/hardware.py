"""Names the hardware behind a benchmark's times. `opencl` and `auto` can each stand for a GPU or for the processor."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_LONG_JOB = Path(__file__).parent / "graphs/mlp.yaml"


def real_device(name):
    """The `device`, `description` and `kind` that `tfl bench` reports for a long job, as it warns of unusable GPUs.

    It has a process and a cache of its own, so that it changes nothing that the caller measures.
    """
    command = [sys.executable, "-P", "-m", "tfl.cli", "bench", _LONG_JOB, "--device", name, "--seconds", "0", "--json"]
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"TFL_CACHE_DIR": cache})
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)["results"][0]


def described(device):
    return f"{device['device']}: {device['description']}; kind: {device['kind']}"


def print_devices(*names):
    """Prints and gives the real devices behind `names`, or behind the one that tfl takes when it is told none."""
    names = names or [os.environ.get("TFL_DEVICE") or "auto"]
    devices = [real_device(name) for name in names]
    for name, device in zip(names, devices, strict=True):
        print(f"tfl runs on {described(device)}" + " (and on numpy, if a job is short)" * (name == "auto"))
    print(flush=True)
    return devices
