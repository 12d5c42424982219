"""Which OpenCL device comes first, and for how long a test of the drivers is believed."""

import json
from types import SimpleNamespace

import pyopencl
import pytest

from support import machine, tfl_process
from tfl.devices.opencl import driver, probe
from tfl.devices.opencl.probe import Found, Probe, Survey

WORKING = Survey([Found("a GPU", "gpu", 8, 2**30, None)], None)
BUSY = Survey([WORKING.devices[0]._replace(problem="a test kernel failed")], None)


@pytest.fixture
def drivers(monkeypatch):
    """Stands for the child process, the clock and the cache."""
    state, cache = SimpleNamespace(answer=WORKING, now=1000.0, tries=0), {}

    def collect(self):
        state.tries += 1
        return state.answer

    monkeypatch.setattr(Probe, "_start", lambda *_: None)
    monkeypatch.setattr(Probe, "_collect", collect)
    monkeypatch.setattr(probe, "time", SimpleNamespace(time=lambda: state.now))
    monkeypatch.setattr(probe, "recall", lambda kind, key: cache.get(key))
    monkeypatch.setattr(probe, "remember", lambda kind, key, data: cache.update({key: data}))
    return state


@pytest.mark.parametrize("setting", ["RUSTICL_ENABLE", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"])
def test_an_answer_lasts_until_a_setting_changes(drivers, monkeypatch, setting):
    assert Probe().result() == Probe().result() == WORKING and drivers.tries == 1
    monkeypatch.setenv(setting, "7")
    assert Probe().result() == WORKING and drivers.tries == 2


def test_a_passing_failure_is_forgotten_and_a_lasting_one_is_seldom_tried(drivers):
    drivers.answer = BUSY
    assert Probe().result() == BUSY
    drivers.answer = WORKING
    assert Probe().survey == WORKING
    drivers.answer, drivers.tries = BUSY, 0
    Probe(again=True).result()
    for _ in range(1000):
        drivers.now += 1
        assert Probe().survey == BUSY
    assert drivers.tries <= 12


def test_a_remembered_device_that_has_gone_is_not_opened(folder, monkeypatch):
    machine("opencl")
    real = Probe().result().devices
    entry = {"devices": [*WORKING.devices, *real], "problem": None, "tried": 0, "until": 1e12}
    (folder / "sitecustomize.py").write_text(
        f"from tfl.devices.opencl import probe\nprobe.recall = lambda *_: {json.dumps(entry)!r}\n"
    )
    (folder / "g.yaml").write_text("nodes: {y: 1 + 1}")
    outcome = tfl_process("run", "g.yaml", "--device", f"opencl:{len(real)}", env={"PYTHONPATH": str(folder)})
    assert outcome.code == 1 and f"there is no device called opencl:{len(real)}" in outcome.err


def test_discrete_gpus_come_first_and_accelerators_last(monkeypatch):
    types = pyopencl.device_type
    kinds = {"fpga": (types.ACCELERATOR, 0), "cpu": (types.CPU, 1), "built-in": (types.GPU, 1), "card": (types.GPU, 0)}
    devices = [
        SimpleNamespace(name=name, type=kind, host_unified_memory=shared) for name, (kind, shared) in kinds.items()
    ]
    monkeypatch.setattr(pyopencl, "get_platforms", lambda: [SimpleNamespace(int_ptr=1, get_devices=lambda: devices)])
    listing = [(device.name, driver.is_gpu(device)) for device in driver.list_devices()]
    assert listing == [("card", True), ("built-in", True), ("cpu", False), ("fpga", False)]
