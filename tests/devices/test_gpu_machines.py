"""Machines with a GPU, on stand-ins: finding NVIDIA's driver, saying why a GPU is unusable, naming what was timed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, Outcome, machine, mpiexec, tfl_process
from support.gpu_machines import (
    AMD,
    DOCKER,
    INTEL,
    NVIDIA,
    build_stand_in,
    card,
    environment_for,
    render_node,
    write_root,
)
from tfl.devices.host import gpus
from tfl.devices.host.cores import processor_name
from tfl.devices.opencl import probe, vendors
from tfl.devices.opencl.probe import Found, Probe, Survey
from tfl.devices.opencl.unusable_gpus import diagnose

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or bool(gpus.present_gpus()), reason="it needs Linux, and a real GPU would be found too"
)
slow = pytest.mark.slow
STAND_IN = "Stand-in H100 (NVIDIA CUDA"
LIBRARY = vendors.NVIDIA_LIBRARY
MOUNTED = f"usr/local/nvidia/lib64/{LIBRARY}"  # Where Kubernetes puts it, and the dynamic linker does not look.
GRAPH = "nodes:\n  x: placeholder(float32, [512, 512])\n  y: reduce_max(x @ x)"  # Worth compiling.
BENCH = ("bench", "g.yaml", "--seconds", 0)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return build_stand_in(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def container(folder, stand_in):
    """The environment of one that has NVIDIA's library and no vendor file."""
    Path("g.yaml").write_text(GRAPH)
    return environment_for(folder / "root", NVIDIA | DOCKER | {MOUNTED: stand_in})


@pytest.fixture
def root(folder, monkeypatch):
    """An empty machine, for this process."""
    monkeypatch.setattr(gpus, "ROOT", folder / "root")
    for name in list(os.environ):
        if name.startswith(probe._DRIVER_SETTINGS) or name in gpus._CONTAINER_SETTINGS:
            monkeypatch.delenv(name)
    return folder / "root"


def opencl_devices(report):
    return [device for device in report["devices"] if device["name"].startswith("opencl")]


def usual_descriptions():
    return [device.description for device in Probe().result().devices]


def python(*arguments, env):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | env)
    return Outcome(done.returncode, done.stdout, done.stderr)


def test_nvidias_library_is_used_without_a_vendor_file(container):
    report = tfl_process("devices", "--json", env=container).json
    gpu, *others = opencl_devices(report)
    assert (gpu["kind"], gpu["usable"], report["unusable_gpus"]) == ("gpu", True, [])
    assert sorted(device["description"] for device in others) == sorted(usual_descriptions())
    (result,) = tfl_process(*BENCH, "--device", "auto", "--json", env=container).json["results"]
    assert (result["device"], result["kind"], result["description"]) == ("opencl:0", "gpu", gpu["description"])
    assert result["description"].startswith(STAND_IN)


@slow
@pytest.mark.parametrize("way", ["name", "path", "stale path", "OCL_ICD_FILENAMES"])
def test_a_registered_library_is_listed_once(folder, stand_in, way):
    names = {"name": [LIBRARY], "path": [stand_in], "stale path": [f"/gone/{LIBRARY}"]}.get(way, [])
    names += vendors.libraries_in(vendors.vendor_folder())
    env = environment_for(folder / "root", {f"vendors/{i}.icd": f"{name}\n" for i, name in enumerate(names)})
    (folder / "root/vendors").mkdir(exist_ok=True)
    env |= {"OCL_ICD_VENDORS": str(folder / "root/vendors"), "LD_LIBRARY_PATH": str(stand_in.parent)}
    env |= {way: str(stand_in)} if way == "OCL_ICD_FILENAMES" else {}
    gpu, *others = opencl_devices(tfl_process("devices", "--json", env=env).json)
    assert gpu["description"].startswith(STAND_IN)
    assert sorted(device["description"] for device in others) == sorted(usual_descriptions())


PROGRAM = """
import json, os, numpy, warnings
{first}
from tfl import api
before = os.environ.get("OCL_ICD_VENDORS")
with warnings.catch_warnings(record=True) as caught:
    model = api.load("g.yaml", device="opencl")
    y = model.run({{"x": numpy.ones((512, 512))}})["y"]
is_same = os.environ.get("OCL_ICD_VENDORS") == before
print(json.dumps([float(y), model._session.device.hardware, is_same, [str(one.message) for one in caught]]))
"""


def test_the_api_finds_it_without_a_cache_and_leaves_the_environment_alone(container):
    y, hardware, is_same, warned = python(
        "-c", PROGRAM.format(first=""), env=container | {"TFL_CACHE_DIR": "/proc/none"}
    ).json
    assert (y, is_same) == (512, True) and hardware.startswith(STAND_IN)
    assert not any("unusable" in message for message in warned)


@slow
def test_a_program_that_loaded_opencl_first_gets_what_it_can_see_and_is_told(container):
    program = PROGRAM.format(first="import pyopencl; pyopencl.get_platforms()")
    for _ in ("probed", "remembered"):
        y, hardware, _, (warned,) = python("-c", program, env=container).json
        assert y == 512 and hardware == machine("opencl").choice.hardware
        assert STAND_IN in warned and "nvidia.icd" in warned


@slow
def test_every_rank_finds_it(container):
    outcome = tfl_process(*BENCH, "--devices", "worker:1/opencl", "--json", env=container, prefix=mpiexec(2))
    (result,) = outcome.json["results"]
    assert STAND_IN in result["description"] and "gpu" in result["kind"]


@pytest.mark.parametrize(
    ("setting", "problem", "cure"),
    [
        ({"STAND_IN": "crash"}, "fails as it loads: the stand-in has crashed", "nvidia-smi"),
        pytest.param(
            {"STAND_IN": "broken"}, "a test kernel failed: RuntimeError: clBuild", "LD_LIBRARY_PATH", marks=slow
        ),
        pytest.param({"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES= hides it", "unset CUDA_VISIBLE", marks=slow),
    ],
)
def test_a_driver_that_fails_is_reported_and_the_others_still_work(container, setting, problem, cure):
    outcome = tfl_process(*BENCH, "--device", "opencl", "--json", env=container | setting)
    (result,), (gpu,) = outcome.json["results"], outcome.json["unusable_gpus"]
    assert (result["kind"], result["description"]) == ("cpu", machine("opencl").choice.hardware)
    assert problem in gpu["problem"] and cure in gpu["help"]
    assert f"opencl runs on {result['description']}" in outcome.err and "is present, but unusable" in outcome.err


def test_devices_and_bench_give_the_cure_for_a_container_without_the_library(tfl, root):
    write_root(root, NVIDIA | DOCKER)
    listing, timed = tfl("devices"), tfl(*BENCH, "--device", "numpy", graph=GRAPH)
    assert listing.code == timed.code == 0
    for text in (listing.out, timed.err):
        assert "an NVIDIA GPU is present, but unusable" in text and "NVIDIA_DRIVER_CAPABILITIES=compute,utility" in text


def registered(*libraries):
    return {f"etc/OpenCL/vendors/{i}.icd": f"{name}\n" for i, name in enumerate(libraries)}


LOADABLE = Path(sys.executable).resolve()
WITH_LIBRARY = NVIDIA | {f"usr/lib64/{LIBRARY}": LOADABLE}
RUSTICL = registered("libRusticlOpenCL.so.1")
# A machine's files, its settings, and words of the problem and its cure.
CAUSES = {
    "no library": (NVIDIA, {}, "no OpenCL driver: install the one of your driver's version"),
    "only the vendor file": (NVIDIA | DOCKER | registered(LIBRARY), {}, "NVIDIA_DRIVER_CAPABILITIES"),
    "an empty library": (NVIDIA | DOCKER | {f"usr/lib64/{LIBRARY}": ""}, {}, "NVIDIA_DRIVER_CAPABILITIES"),
    "no sysfs": ({"dev/nvidia3": ""}, {"NVIDIA_VISIBLE_DEVICES": "all"}, "NVIDIA_DRIVER_CAPABILITIES"),
    "not passed in": (card("0x10de", "nvidia") | DOCKER, {}, "docker run --gpus all"),
    "only in /proc": ({"proc/driver/nvidia/gpus/0/information": ""} | DOCKER, {}, "docker run --gpus all"),
    "no kernel driver": (card("0x10de"), {}, "install NVIDIA's driver"),
    "nouveau": (card("0x10de", "nouveau") | render_node("nouveau"), {}, "install NVIDIA's own driver"),
    "hidden": (WITH_LIBRARY, {"CUDA_VISIBLE_DEVICES": "-1"}, "=-1 hides it: unset CUDA_VISIBLE_DEVICES"),
    "perhaps hidden": (WITH_LIBRARY, {"CUDA_VISIBLE_DEVICES": "7"}, "no GPU under CUDA_VISIBLE_DEVICES=7"),
    "one driver named": (WITH_LIBRARY, {"OCL_ICD_VENDORS": "pocl.icd"}, "OCL_ICD_VENDORS allows only pocl.icd"),
    "not listed": (WITH_LIBRARY, {}, "does not list it: see whether `nvidia-smi` works"),
    "amd": (AMD, {}, "rocm-opencl-runtime"),
    "amd not passed in": (card("0x1002", "amdgpu", "0x120000") | DOCKER, {}, "--device /dev/kfd --device /dev/dri"),
    "amd hidden": (AMD | registered("libamdocl64.so"), {"ROCR_VISIBLE_DEVICES": ""}, "unset ROCR_VISIBLE_DEVICES"),
    "amd too old": (AMD | registered("libamdocl64.so"), {}, "rocminfo"),
    "another folder": (AMD | registered("libamdocl64.so"), {"OCL_ICD_VENDORS": "."}, "copy its .icd file there"),
    "rusticl off": (AMD | RUSTICL, {"RUSTICL_ENABLE": "llvmpipe"}, "set RUSTICL_ENABLE=radeonsi"),
    "rusticl on": (AMD | RUSTICL, {"RUSTICL_ENABLE": "radeonsi"}, "a newer Mesa"),
    "intel": (INTEL, {}, "apt install intel-opencl-icd"),
    "mali": (render_node("panthor"), {}, "RUSTICL_ENABLE=panfrost"),
    "wsl": ({"dev/dxg": ""} | card("0x1414", "dxgkrnl", "0x030200"), {}, "on Windows or on Linux itself"),
}
ONLY_A_CPU = Survey([Found("pthread-AMD EPYC, like Intel's (PoCL 3.0)", "cpu", 2, 2**30, None)], None)


@pytest.mark.parametrize("case", CAUSES)
def test_each_cause_gets_its_cure(root, monkeypatch, case):
    files, settings, words = CAUSES[case]
    write_root(root, files)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    (gpu,) = diagnose(gpus.present_gpus(), ONLY_A_CPU)
    assert words in f"{gpu.problem}: {gpu.help}"


def test_a_file_that_may_not_be_opened_is_named(root, monkeypatch):
    write_root(root, AMD | registered("libamdocl64.so"))
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "kfd")  # The superuser may open any.
    (gpu,) = diagnose(gpus.present_gpus(), ONLY_A_CPU)
    assert gpu.problem.endswith("dev/kfd") and "render" in gpu.help


def test_only_the_maker_without_a_device_is_reported(root):
    write_root(root, NVIDIA | INTEL)
    built_in = Found("Intel(R) Iris(R) Xe Graphics (Intel(R) OpenCL Graphics 24)", "integrated gpu", 96, 2**30, None)
    assert [gpu.gpu for gpu in diagnose(gpus.present_gpus(), Survey([built_in], None))] == ["an NVIDIA GPU"]


@pytest.mark.parametrize(
    "files",
    [
        card("0x1a03", "ast"),
        card("0x102b", "mgag200"),
        card("0x1002", device="0x515e"),
        card("0x1234", "bochs-drm"),
        card("0x15ad", "vmwgfx") | render_node("vmwgfx"),
        card("0x1af4", "virtio-pci") | render_node("virtio_gpu"),
        card("0x10de", "vfio-pci"),
        card("0x10de", "snd_hda_intel", "0x040300"),
        card("0x8086", "intel_vpu", "0x120000"),
    ],
)
def test_consoles_emulated_cards_and_other_chips_are_no_gpus(root, files):
    write_root(root, files)
    assert gpus.present_gpus() == []


def test_the_library_is_found_in_the_dynamic_linkers_order(root, stand_in, monkeypatch):
    of_32_bits = stand_in.read_bytes().replace(b"\x7fELF\x02", b"\x7fELF\x01", 1)
    write_root(root, {f"lib32/{LIBRARY}": of_32_bits, f"opt/{LIBRARY}": stand_in, f"own/{LIBRARY}": stand_in})
    assert vendors.nvidia_library() is None and not vendors.may_have_gpu()
    answers = {probe._surroundings()}
    write_root(root, {MOUNTED: stand_in})
    assert vendors.nvidia_library() == root / MOUNTED and vendors.may_have_gpu()
    assert probe._surroundings() not in answers
    paths = [str(root / folder / LIBRARY) for folder in ("lib32", "opt")]
    write_root(root, {"etc/ld.so.cache": "\0".join(["glibc-ld.so.cache1.1", *paths, ""])})
    assert vendors.nvidia_library() == root / "opt" / LIBRARY
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{root}/lib32::{root}/own")
    assert vendors.nvidia_library() == root / "own" / LIBRARY


def test_a_machine_without_a_gpu_starts_no_probe(folder):
    Path("g.yaml").write_text(GRAPH)
    env = environment_for(folder / "root", {}) | {"OCL_ICD_VENDORS": "", "OCL_ICD_FILENAMES": ""}
    with open("root/site/sitecustomize.py", "a") as site:
        site.write("from tfl.devices.opencl import probe\ndel probe.Probe\n")
    report = tfl_process(*BENCH, "--device", "auto", "--json", env=env).json
    assert (report["results"][0]["device"], report["unusable_gpus"]) == ("cpu", [])


def test_bench_names_the_hardware_and_says_if_the_baseline_had_other(tfl):
    command = (*BENCH, "--device", "numpy")
    (result,) = tfl(*command, "--json", graph=GRAPH).json["results"]
    assert result["kind"] == "cpu" and result["description"].startswith(f"{processor_name()}, numpy ")
    for hardware in ({}, {"description": result["description"]}, {"description": "a 486"}):
        Path("old.json").write_text(json.dumps({"results": [{"device": "numpy", "median_ms": 1e9} | hardware]}))
        outcome = tfl(*command, "--baseline", "old.json")
        assert outcome.code == 0 and f"numpy is {result['description']}; kind: cpu" in outcome.out
        assert ("in the baseline" in outcome.err) == ("a 486" in outcome.err) == ("a 486" in hardware.values())


ON_GPU = ROOT / "tests/benchmarks/on_gpu.py"


def test_on_gpu_refuses_a_cpu_on_either_side(container):
    ours = python(ON_GPU, "--device", "numpy", env=container)
    assert (ours.code, ours.out) == (1, "") and f"tfl's device is no GPU, but numpy: {processor_name()}" in ours.err
    theirs = python(ON_GPU, "--torch-device", "cpu", env=container)
    assert (theirs.code, theirs.out) == (1, "") and "PyTorch's device is no GPU" in theirs.err


@slow
def test_on_gpu_refuses_opencl_on_a_cpu_and_gives_the_cure(folder):
    outcome = python(ON_GPU, env=environment_for(folder / "root", NVIDIA | DOCKER) | {"TFL_OPENCL_SCHEDULE": "gpu"})
    assert (outcome.code, outcome.out) == (1, "")
    assert "with the GPU schedule; kind: cpu" in outcome.err and "NVIDIA_DRIVER_CAPABILITIES" in outcome.err


@slow
def test_on_gpu_names_both_devices_in_its_heading(container):
    pytest.importorskip("torch")
    container["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    outcome = python(ON_GPU, "--torch-device", "cpu", "--allow-cpu", "mlp forward", env=container)
    heading, _, row, *_ = outcome.out.splitlines()
    assert outcome.code == 0 and row.startswith("| mlp forward |")
    assert f"tfl on opencl:0: {STAND_IN}" in heading and f"PyTorch on cpu: {processor_name()}" in heading
