"""The GPUs that Linux shows, whether or not a driver for computing is installed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")

# By PCI vendor. Management chips (ASPEED, Matrox) and emulated cards (QEMU, VMware, Hyper-V) have other vendors.
_MAKERS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
# ATI's Rage XL and ES1000 drive the consoles of old servers, and QEMU can emulate its Rage 128 and Radeon 7000.
_CONSOLES = {("0x1002", device) for device in ("0x4752", "0x515e", "0x5046", "0x5159")}
_DISPLAY_CLASS, _ACCELERATOR_CLASS = "0x03", "0x12"  # AMD's Instinct MI300 has the second.
_FOR_VIRTUAL_MACHINES = ("vfio-pci", "pci-stub")
# By the kernel's driver of a render node. This finds the GPUs that are not on PCI.
_MAKERS_BY_DRIVER = {
    "nvidia": "NVIDIA", "nouveau": "NVIDIA", "amdgpu": "AMD", "radeon": "AMD", "i915": "Intel", "xe": "Intel",
    "panfrost": "Arm", "panthor": "Arm", "msm": "Qualcomm", "msm_dpu": "Qualcomm", "asahi": "Apple",
}  # fmt: skip
# A sandbox may hide sysfs, and then these are the only signs.
_SIGNS = {
    "NVIDIA": ("dev/nvidia[0-9]*", "dev/nvidiactl", "proc/driver/nvidia/gpus/*"),
    "AMD": ("dev/kfd",),
    "WSL": ("dev/dxg",),  # Windows lends its GPUs through this, whoever made them.
}
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", ".singularity.d")
_CONTAINER_SETTINGS = ("KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES", "container")


class Gpus(NamedTuple):
    """All of one maker's."""

    maker: str
    kernel_drivers: set[str]
    nodes: list[Path]  # The files in /dev through which programs reach them.


def present_gpus() -> list[Gpus]:
    found: dict[str, Gpus] = {}

    def of(maker: str) -> Gpus:
        return found.setdefault(maker, Gpus(maker, set(), []))

    for card in _matching("sys/bus/pci/devices/*"):
        if maker := _maker_of_card(card):
            of(maker).kernel_drivers.update(filter(None, [_kernel_driver(card)]))
    for render in _matching("sys/class/drm/renderD*"):
        if maker := _MAKERS_BY_DRIVER.get(driver := _kernel_driver(render / "device")):
            of(maker).kernel_drivers.add(driver)
            of(maker).nodes.extend(_matching(f"dev/dri/{render.name}") if driver != "nvidia" else [])
    for maker, patterns in _SIGNS.items():
        for sign in (sign for pattern in patterns for sign in _matching(pattern)):
            if sign.parent.name == "dev":
                of(maker).nodes.append(sign)
            else:
                of(maker).kernel_drivers.add("nvidia")
    return list(found.values())


def is_in_container() -> bool:
    return any(map(_matching, _CONTAINER_FILES)) or any(map(os.environ.get, _CONTAINER_SETTINGS))


def _maker_of_card(card: Path) -> str | None:
    kind = _text(card / "class")[:4]
    if kind not in (_DISPLAY_CLASS, _ACCELERATOR_CLASS) or _kernel_driver(card) in _FOR_VIRTUAL_MACHINES:
        return None
    maker = _MAKERS.get(vendor := _text(card / "vendor"))
    is_gpu = (vendor, _text(card / "device")) not in _CONSOLES if kind == _DISPLAY_CLASS else maker == "AMD"
    return maker if is_gpu else None


def _kernel_driver(device: Path) -> str:
    try:
        return (device / "driver").readlink().name
    except OSError:
        return ""


def _matching(pattern: str) -> list[Path]:
    try:
        return sorted(ROOT.glob(pattern))
    except OSError:
        return []


def _text(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
