"""Finds a C compiler, and builds libraries with it. Each source is compiled by itself and cached by its text."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import os
import platform
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tfl.devices.cache.store import recall, remember, workshop
from tfl.devices.host.cores import usable_cores
from tfl.graphio.diagnostics import TflError

# Kernels are vectorized already, so the compiler's own attempts would only take time.
_FLAGS = ("-O2", "-fPIC", "-w", "-g0", "-fno-math-errno", "-fno-tree-vectorize", "-fno-stack-protector")
# CC is often set for other builds too. These of its flags would give wrong values, so they are left out.
_FAST_MATH = re.compile(
    r"-Ofast|-f(fast-math|finite-math-only|unsafe-math-optimizations|associative-math|reciprocal-math|approx-func"
    r"|no-signed-zeros|no-honor-(nans|infinities)|p-model=(fast|aggressive))"
)
# NEON needs no flag, but Arm's products of bytes do. On Apple's processors they are the default.
_NATIVE_FLAGS = {"x86_64": "-march=native", "amd64": "-march=native", "aarch64": "-mcpu=native"}
_LONGEST_LOG = 2000
_PROCESSOR_FIELDS = (b"model", b"cpu family", b"flags", b"Features", b"CPU part")  # For x86 and for Arm.


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    macros: str  # What it predefines, which tells its version and every feature of the processor that it will use.

    @property
    def identity(self) -> str:
        return f"{self.command} {self.macros}"

    @property
    def description(self) -> str:
        is_clang = self.defines("__clang__")
        version = re.search(rf"#define {'__clang_major__' if is_clang else '__GNUC__'} (\d+)", self.macros)
        return f"{'clang' if is_clang else 'gcc'} {version[1] if version else ''}".strip()

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros

    def library(self, sources: Sequence[str]) -> ctypes.CDLL:
        key = self.identity + "".join(sources)
        try:
            with workshop() as folder:
                # It is loaded from a copy whose checksum was right, since loading a damaged one would end the process.
                path = Path(folder, f"{os.urandom(8).hex()}.so")
                if stored := recall("library", key):
                    path.write_bytes(stored)
                else:
                    self._link(sources, path)
                    remember("library", key, path.read_bytes())
                return ctypes.CDLL(str(path))
        except OSError as error:
            raise _failure(f"what {self.command[0]} builds cannot be written or loaded: {error}") from None

    def _link(self, sources: Sequence[str], path: Path) -> None:
        from concurrent.futures import ThreadPoolExecutor

        longest_first = sorted(sources, key=len, reverse=True)
        objects = [path.with_name(f"{i}.o") for i in range(len(sources))]
        with ThreadPoolExecutor(usable_cores()) as threads:
            list(threads.map(self._compile, longest_first, objects))
        _call(
            [*self.command, "-shared", *(file.name for file in objects), "-o", path.name, "-lm", "-lpthread"],
            path.parent,
        )

    def _compile(self, source: str, path: Path) -> None:
        if stored := recall("kernel", self.identity + source):
            path.write_bytes(stored)
            return
        path.with_suffix(".c").write_text(source, "utf-8")
        _call([*self.command, "-c", path.with_suffix(".c").name, "-o", path.name], path.parent)
        remember("kernel", self.identity + source, path.read_bytes())


def _failure(message: str) -> TflError:
    return TflError(message, help="name another compiler in CC, or use --device numpy", code="device")


def _call(command: Sequence[str], folder: Path | None = None) -> str:
    import subprocess

    env = os.environ | {"TMPDIR": str(folder)} if folder else None  # The usual one may be full.
    try:
        done = subprocess.run(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise _failure(f"{command[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise _failure(f"{command[0]} failed: {done.stderr.strip()[:_LONGEST_LOG] or f'exit {done.returncode}'}")
    return done.stdout


def candidates() -> list[list[str]]:
    """The compilers to try, best first. One that the user names is the only one."""
    if named := os.environ.get("CC", "").strip():
        try:
            program, *flags = shlex.split(named)
        except ValueError as error:
            raise _failure(f"CC is {named}, which is no command: {error}") from None
        return [[os.path.abspath(found) if (found := shutil.which(program)) else program, *flags]]
    commands = [[os.path.abspath(found)] for name in ("cc", "gcc", "clang") if (found := shutil.which(name))]
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        commands.append([str(Path(zig.origin).with_name("zig")), "cc"])
    return commands


@functools.cache
def toolchain_of(*command: str) -> Toolchain:
    """The user's own flags come last, so that they win."""
    first_flag = next((i for i, word in enumerate(command) if word.startswith("-")), len(command))
    start = (*command[:first_flag], *_FLAGS)
    flags = [flag for flag in command[first_flag:] if not _FAST_MATH.fullmatch(flag)]
    native = _NATIVE_FLAGS.get(platform.machine().lower())
    if native and not any(flag.startswith(("-march", "-mcpu")) for flag in flags):
        with contextlib.suppress(TflError):  # A compiler may be older than the processor.
            return _with_macros((*start, native, *flags))
    return _with_macros((*start, *flags))


def _with_macros(whole: tuple[str, ...]) -> Toolchain:
    key = _surroundings(whole)
    if key and (stored := recall("compiler", key)):
        return Toolchain(whole, stored.decode())
    macros = _call([*whole, "-dM", "-E", "-x", "c", "-"])
    if key:
        remember("compiler", key, macros.encode())
    return Toolchain(whole, macros)


def _surroundings(command: Sequence[str]) -> str | None:
    """What decides a compiler's macros. None unless Linux describes the processor, since machines may share a cache."""
    try:
        status = os.stat(command[0])
        with open("/proc/cpuinfo", "rb") as file:
            first_core = list(itertools.takewhile(bytes.strip, file))
    except OSError:
        return None
    processor = [line for line in first_core if line.startswith(_PROCESSOR_FIELDS)]
    return repr((command, status.st_ino, status.st_size, status.st_ctime_ns, processor)) if processor else None
