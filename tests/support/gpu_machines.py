"""Machines with GPUs: the files by which Linux shows them, and a stand-in for NVIDIA's OpenCL library."""

import ctypes
import subprocess
from pathlib import Path

from support import machine, program
from tfl.devices.opencl.vendors import NVIDIA_LIBRARY


def card(vendor, driver=None, kind="0x030000", device="0x1234", slot="0000:01:00.0"):
    folder = f"sys/bus/pci/devices/{slot}"
    files = {f"{folder}/class": f"{kind}\n", f"{folder}/vendor": f"{vendor}\n", f"{folder}/device": f"{device}\n"}
    return files | ({f"{folder}/driver": Path("../drivers", driver)} if driver else {})


def render_node(driver, number=128):
    name = f"renderD{number}"
    return {f"sys/class/drm/{name}/device/driver": Path("../drivers", driver), f"dev/dri/{name}": ""}


NVIDIA = card("0x10de", "nvidia", "0x030200") | {"dev/nvidiactl": "", "dev/nvidia0": ""}
AMD = card("0x1002", "amdgpu") | render_node("amdgpu") | {"dev/kfd": ""}
INTEL = card("0x8086", "i915", slot="0000:00:02.0") | render_node("i915", 129)
DOCKER = {".dockerenv": ""}


def write_root(root, files):
    """Each file is text, bytes, or the Path that a link leads to."""
    root.mkdir(exist_ok=True)
    for name, contents in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, Path):
            path.symlink_to(contents)
        else:
            path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return root


def environment_for(root, files):
    """In which a new process takes `root` for the root of the machine, and has a cache of its own."""
    site = f"import pathlib\nfrom tfl.devices.host import gpus\ngpus.ROOT = pathlib.Path({str(root)!r})\n"
    write_root(root, files | {"site/sitecustomize.py": site})
    return {"PYTHONPATH": str(root / "site"), "TFL_CACHE_DIR": str(root / "cache")}


def build_stand_in(folder):
    """It passes its work to the driver that the other tests use."""
    flags = ["-shared", "-fPIC", f'-DREAL="{_working_library()}"', f"-Wl,-soname,{NVIDIA_LIBRARY}"]
    source = Path(__file__).with_name("stand_in_driver.c")
    subprocess.run([program("gcc"), *flags, source, "-o", folder / NVIDIA_LIBRARY, "-ldl"], check=True)
    return folder / NVIDIA_LIBRARY


def _working_library():
    """The file that holds the first function in the platform's table."""
    platform = machine("opencl").choice.driver.device.platform.int_ptr
    address = ctypes.c_size_t.from_address(ctypes.c_size_t.from_address(platform).value).value
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= address < end:
            return line.split(maxsplit=5)[5]
    raise AssertionError("the driver is in no file")
