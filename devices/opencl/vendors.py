"""Which drivers OpenCL's loader will find, and how NVIDIA's is added where no vendor file registers it.

The loader reads one folder of *vendor files*, each of which names a driver's library. NVIDIA's container runtime
mounts the library and leaves out the file. Nothing here loads a library or starts a process.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tfl.devices.cache.store import scratch_folder
from tfl.devices.host import gpus

NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
_SYSTEM_VENDORS = "etc/OpenCL/vendors"
# Where the dynamic linker looks last, and where container runtimes, WSL and NixOS put a driver without telling it.
_LIBRARY_FOLDERS = (
    "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib", "usr/local/nvidia/lib64",
    "usr/local/nvidia/lib", ".singularity.d/libs", "usr/lib/wsl/lib", "run/opengl-driver/lib",
)  # fmt: skip


def pyopencl_folder() -> Path | None:
    spec = importlib.util.find_spec("pyopencl")
    return Path(spec.origin).parent if spec and spec.origin else None


def system_folder() -> Path:
    return gpus.ROOT / _SYSTEM_VENDORS


def vendor_folder() -> Path:
    """The one that the loader reads. OCL_ICD_VENDORS may instead name one driver, which is then the only one."""
    if named := os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH"):
        return Path(named)
    is_from_conda = any(Path(sys.prefix, "conda-meta").glob("pyopencl-*"))  # Its loader is built for its environment.
    return Path(sys.prefix, _SYSTEM_VENDORS) if is_from_conda else system_folder()


def only_driver() -> str | None:
    named = os.environ.get("OCL_ICD_VENDORS")
    return named if named and not os.path.isdir(named) else None


def libraries_in(folder: Path) -> list[str]:
    """Those that its vendor files name."""
    libraries = []
    with contextlib.suppress(OSError):
        for file in sorted(folder.glob("*.icd")):
            with contextlib.suppress(OSError):
                libraries.append(os.fsdecode(file.read_bytes()).partition("\n")[0].strip())
    return libraries


def nvidia_library() -> Path | None:
    """As the dynamic linker would find it, or else in one of the usual folders."""
    if sys.platform != "linux":
        return None
    named = [Path(folder, NVIDIA_LIBRARY) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    usual = [gpus.ROOT / folder / NVIDIA_LIBRARY for folder in _LIBRARY_FOLDERS]
    return next((path.absolute() for path in (*named, *_in_linker_cache(), *usual) if _is_loadable(path)), None)


def _in_linker_cache() -> list[Path]:
    """The cache holds each library's path as a C string."""
    try:
        cache, ending = (gpus.ROOT / "etc/ld.so.cache").read_bytes(), f"/{NVIDIA_LIBRARY}".encode()
    except OSError:
        return []
    return [Path(os.fsdecode(text)) for text in cache.split(b"\0") if text.endswith(ending)] if ending in cache else []


def _is_loadable(library: Path) -> bool:
    """Drivers come with 32-bit twins, and an image that was saved from a container keeps empty files in their place."""
    try:
        with open(library, "rb") as theirs, open("/proc/self/exe", "rb") as ours:
            one, other = theirs.read(20), ours.read(20)
    except OSError:
        return False
    return (one[:6], one[18:]) == (other[:6], other[18:])  # ELF's mark, word size and byte order, and its machine.


def unregistered_nvidia() -> Path | None:
    """NVIDIA's library, if it is here and the loader would miss it.

    A vendor file with a bare name does not count, since the library may lie where the dynamic linker does not look. If
    it does look there, both lead to one platform, which `driver.list_devices` lists once.
    """
    if only_driver() or not (library := nvidia_library()):
        return None
    paths = [Path(name) for name in libraries_in(vendor_folder()) if "/libnvidia-opencl.so" in name]
    return None if any(map(_is_loadable, paths)) else library


def may_have_gpu() -> bool:
    """On Linux, looking for a driver's files is far quicker than trying the drivers."""
    if sys.platform != "linux" or os.environ.get("OCL_ICD_FILENAMES") or os.environ.get("OCL_ICD_VENDORS"):
        return True
    return bool(libraries_in(vendor_folder()) or nvidia_library())


@contextlib.contextmanager
def registering(library: Path | None) -> Iterator[None]:
    """If the loader starts inside this, it finds `library` as well. The environment is then as it was before.

    The loader gets a copy of its folder, since ocl-icd 2.3.1, as in pyopencl 2025.1, ignores OCL_ICD_FILENAMES. The
    PoCL that pip brings is found whatever the folder is.
    """
    if library is None:
        yield
        return
    folder, before = scratch_folder(), os.environ.get("OCL_ICD_VENDORS")
    for number, name in enumerate([*libraries_in(vendor_folder()), str(library)]):
        (folder / f"{number:03}.icd").write_bytes(os.fsencode(name) + b"\n")
    os.environ["OCL_ICD_VENDORS"] = str(folder)
    try:
        yield
    finally:
        if before is None:
            del os.environ["OCL_ICD_VENDORS"]
        else:
            os.environ["OCL_ICD_VENDORS"] = before
