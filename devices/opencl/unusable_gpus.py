"""Says why a GPU that is present has no usable OpenCL device, and what cures that."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfl.devices.host.gpus import Gpus, is_in_container
from tfl.devices.opencl import vendors
from tfl.devices.opencl.probe import LOADED_TOO_EARLY, Survey
from tfl.graphio.diagnostics import Diagnostic, warning


class UnusableGpu(NamedTuple):
    gpu: str
    problem: str
    help: str

    @property
    def warning(self) -> Diagnostic:
        return warning(f"{self.gpu} is present, but unusable: {self.problem}", help=self.help, code="device")


class _Maker(NamedTuple):
    gpu: str
    described: str  # A pattern for the descriptions of its OpenCL devices.
    libraries: str  # A pattern for its own drivers in vendor files.
    install: str
    check: str  # What to do when all seems to be in place.
    in_docker: str = "--device /dev/dri"
    rusticl: str = ""  # Its name in RUSTICL_ENABLE.
    hidden_by: Sequence[str] = ()


def _through_mesa(gpu: str, described: str, rusticl: str) -> _Maker:
    install = f"install Mesa's (apt install mesa-opencl-icd), and set RUSTICL_ENABLE={rusticl}"
    return _Maker(gpu, described, "(?i)mali|adreno", install, "install a newer Mesa", rusticl=rusticl)


_MAKERS = {
    "NVIDIA": _Maker(
        "an NVIDIA GPU",
        r"NVIDIA|\bNV[0-9A-F]{2,3}\b",
        "libnvidia-opencl",
        "install the one of your driver's version: libnvidia-compute-VERSION on Ubuntu, nvidia-opencl-icd on Debian",
        "see whether `nvidia-smi` works and shows the GPU free; after an upgrade of the driver, restart the machine",
        in_docker="--gpus all",
        hidden_by=["CUDA_VISIBLE_DEVICES"],
    ),
    "AMD": _Maker(
        "an AMD GPU",
        r"AMD|Radeon|\bgfx\d",
        "libamdocl",
        "install ROCm's (rocm-opencl-runtime), or Mesa's (apt install mesa-opencl-icd) with RUSTICL_ENABLE=radeonsi",
        "see whether `rocminfo` lists it; Mesa's driver (mesa-opencl-icd, RUSTICL_ENABLE=radeonsi) knows older GPUs",
        in_docker="--device /dev/kfd --device /dev/dri",
        rusticl="radeonsi",
        hidden_by=["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"],
    ),
    "Intel": _Maker(
        "an Intel GPU",
        "Intel",
        "libigdrcl",
        "install Intel's: apt install intel-opencl-icd",
        "install a release of intel-opencl-icd that supports this generation of GPU",
        rusticl="iris",
        hidden_by=["ZE_AFFINITY_MASK"],
    ),
    "Arm": _through_mesa("an Arm Mali GPU", "Mali", "panfrost"),
    "Qualcomm": _through_mesa("a Qualcomm Adreno GPU", r"Adreno|\bFD\d", "freedreno"),
    "Apple": _through_mesa("an Apple GPU", "Apple", "asahi"),
    "WSL": _Maker(
        "a GPU that Windows lends to WSL",
        "",
        "libigdrcl|libamdocl|libnvidia-opencl",
        "install intel-opencl-icd for Intel's, or ROCm for AMD's; if NVIDIA's driver brings no OpenCL to WSL, run tfl "
        "on Windows or on Linux itself",
        "update the GPU's driver in Windows, or run tfl on Windows or on Linux itself",
        in_docker="--device /dev/dxg",
    ),
}
_VENDOR_FILE = f"register it for every program: echo {vendors.NVIDIA_LIBRARY} > /etc/OpenCL/vendors/nvidia.icd"

_Cause = tuple[str, str] | None  # A problem and its cure.


def diagnose(present: Sequence[Gpus], survey: Survey) -> list[UnusableGpu]:
    """The devices that failed their test, and then the makers of whose GPUs no driver lists any."""
    listed = [device for device in survey.devices if device.is_gpu]
    found = [
        UnusableGpu(device.description, device.problem, _after_failure(device.description, device.problem))
        for device in listed
        if device.problem
    ]
    for gpus in present:
        maker = _MAKERS[gpus.maker]
        if not any(re.search(maker.described, device.description) for device in listed):
            causes = (rule(gpus, maker, survey) for rule in _RULES)
            cause = next(filter(None, causes), ("its OpenCL driver does not list it", maker.check))
            found.append(UnusableGpu(maker.gpu, *cause))
    return found


def _after_failure(description: str, problem: str) -> str:
    if problem == LOADED_TOO_EARLY:
        return _VENDOR_FILE
    if "NVIDIA" in description and (library := vendors.unregistered_nvidia()):
        # The library loads the rest of the driver by name, so its folder must be one that the dynamic linker searches.
        return f"{_MAKERS['NVIDIA'].check}; or add {library.parent} to LD_LIBRARY_PATH"
    return "see whether another program holds the GPU, and update its driver; `tfl devices` tries again"


def _hidden(gpus: Gpus, maker: _Maker, survey: Survey) -> _Cause:
    for name in maker.hidden_by:
        if re.fullmatch(r"|-\d.*|none|void|NoDevFiles", value := os.environ.get(name, "0").strip()):
            return f"{name}={value} hides it", f"unset {name}"
    return None


def _out_of_reach(gpus: Gpus, maker: _Maker, survey: Survey) -> _Cause:
    if gpus.maker == "NVIDIA" and "nouveau" in gpus.kernel_drivers:
        return "it has the kernel's nouveau driver", "install NVIDIA's own driver"
    if gpus.nodes:
        return None
    if not gpus.kernel_drivers:
        return "the kernel has no driver for it", f"install {gpus.maker}'s driver, and restart the machine"
    if is_in_container():
        return "this container was started without it", f"start it with the GPU, as in docker run {maker.in_docker}"
    return "it has no file in /dev", maker.check


def _forbidden(gpus: Gpus, maker: _Maker, survey: Survey) -> _Cause:
    for node in gpus.nodes:
        if not os.access(node, os.R_OK | os.W_OK):
            return f"you may not open {node}", "join the group that owns it, mostly render or video, and log in again"
    return None


def _crashing(gpus: Gpus, maker: _Maker, survey: Survey) -> _Cause:
    if gpus.maker == "NVIDIA" and survey.left_out:
        return f"{vendors.nvidia_library()} fails as it loads: {survey.left_out}", maker.check
    return None


def _passed_over(gpus: Gpus, maker: _Maker, survey: Survey) -> _Cause:
    if named := vendors.only_driver():
        return f"OCL_ICD_VENDORS allows only {named}", "unset it, or let it name a folder of .icd files"
    system, own = vendors.system_folder(), vendors.vendor_folder()
    if not _has_driver(gpus, maker) and _any_matches(maker.libraries, vendors.libraries_in(system)) and own != system:
        return f"its driver is registered in {system}, and OpenCL reads {own}", "copy its .icd file there"
    return None


def _switched_off(gpus: Gpus, maker: _Maker, survey: Survey) -> _Cause:
    if not maker.rusticl or _has_driver(gpus, maker) or not _any_matches("Rusticl", _registered()):
        return None
    if maker.rusticl in os.environ.get("RUSTICL_ENABLE", ""):
        return "Mesa's Rusticl does not list it", "install a newer Mesa, or the maker's own OpenCL driver"
    return "Mesa's Rusticl is not switched on for it", f"set RUSTICL_ENABLE={maker.rusticl}"


def _without_driver(gpus: Gpus, maker: _Maker, survey: Survey) -> _Cause:
    if _has_driver(gpus, maker):
        return None
    if gpus.maker == "NVIDIA" and is_in_container():
        cure = "start it with NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        return f"this container lacks {vendors.NVIDIA_LIBRARY}", cure
    return "it has no OpenCL driver", maker.install


def _perhaps_hidden(gpus: Gpus, maker: _Maker, survey: Survey) -> _Cause:
    for name in filter(os.environ.get, maker.hidden_by):
        return f"its OpenCL driver lists no GPU under {name}={os.environ[name]}", f"unset that, or {maker.check}"
    return None


def _has_driver(gpus: Gpus, maker: _Maker) -> bool:
    if gpus.maker == "NVIDIA":  # An image may bring the vendor file, while the library must come from the host.
        return bool(vendors.nvidia_library()) or any(
            os.path.isabs(name) and os.path.exists(name) for name in _registered() if maker.libraries in name
        )
    return _any_matches(maker.libraries, _registered())


def _registered() -> list[str]:
    return [*vendors.libraries_in(vendors.vendor_folder()), *os.environ.get("OCL_ICD_FILENAMES", "").split(":")]


def _any_matches(pattern: str, libraries: Sequence[str]) -> bool:
    return any(re.search(pattern, library) for library in libraries)


# The first that applies is told.
_RULES: list[Callable[[Gpus, _Maker, Survey], _Cause]] = [
    _hidden, _out_of_reach, _forbidden, _crashing, _passed_over, _switched_off, _without_driver, _perhaps_hidden,
]  # fmt: skip
