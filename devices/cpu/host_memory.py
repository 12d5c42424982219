"""Memory of this process that kernels use in place."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys

import numpy as np

from tfl.devices.compiler.target import CACHE_LINE
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType
from tfl.engine.runtime.device import Resident, Stored, viewed
from tfl.graphio.data.tensors.file_bytes import mapping_of, page_out
from tfl.graphio.data.tensors.pieces import copy_pieces

# Sizes whose memory malloc would not give back to the system, once initial values have been replaced.
_KEPT_BY_MALLOC = range(2**15, 2**22)


def address_of(array: Array) -> int:
    if array.flags.writeable and array.size and array.dtype.kind in "fiub":  # This way is several times as quick.
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def aligned_bytes(count: int) -> Array:
    spare = np.empty(count + CACHE_LINE, np.uint8)
    return spare[-address_of(spare) % CACHE_LINE :][:count]


def _untouched(count: int) -> Array:
    """Zeros, whose pages cost nothing until they are written."""
    return np.frombuffer(mmap.mmap(-1, count, access=mmap.ACCESS_COPY), np.uint8)


def _touched(count: int) -> Array:
    """Zeros that will all be written soon. Linux gives their pages at once far sooner than it does one by one."""
    if not hasattr(mmap, "MAP_POPULATE"):
        return _untouched(count)
    return np.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE | mmap.MAP_POPULATE), np.uint8)


def _is_zeros(array: Array) -> bool:
    """Whether it is one 0 that stands for all its elements."""
    return not any(array.strides) and not any(array.flat[:1].tobytes())


def return_freed_memory() -> None:
    """Compiling and initial values leave megabytes of holes in the heap, which glibc keeps and no large block fits."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


class Block:
    """Memory that variables' values share. Once none of them is in use, it joins `spare`."""

    __slots__ = ("address", "memory", "spare")

    def __init__(self, memory: Array, spare: list[Array]) -> None:
        self.memory, self.address, self.spare = memory, address_of(memory), spare

    def __del__(self) -> None:
        self.spare.append(self.memory)


class Blocks:
    """Hands out blocks of one size again and again, so that steps allocate nothing."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.spare: list[Array] = []

    def take(self) -> Block:
        return Block(self.spare.pop() if self.spare else self._allocate(), self.spare)

    def _allocate(self) -> Array:
        if self.nbytes in _KEPT_BY_MALLOC:
            return _untouched(self.nbytes)
        if self.nbytes >= _KEPT_BY_MALLOC.stop:
            return_freed_memory()
        return aligned_bytes(self.nbytes)


class _Loan:
    """The base of a view, through which the view holds a HostArray."""

    def __init__(self, value: HostArray, nbytes: int) -> None:
        self.value = value
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (value.address, True)}


class HostArray(Resident):
    __slots__ = ("address", "block", "dtype", "shape")

    def __init__(self, dtype: DType, shape: Shape, block: Block, offset: int = 0) -> None:
        self.dtype, self.shape, self.block, self.address = dtype, shape, block, block.address + offset

    @classmethod
    def of(cls, array: Array, must_copy: bool = False) -> HostArray:
        if array.flags.c_contiguous and array.flags.aligned and not array.flags.writeable and not must_copy:
            return cls(array.dtype, array.shape, Block(array.reshape(-1).view(np.uint8), []))
        if array.flags.c_contiguous and array.nbytes >= _KEPT_BY_MALLOC.start and mapping_of(array) and not must_copy:
            return MisalignedArray(array)
        if array.nbytes >= _KEPT_BY_MALLOC.start and _is_zeros(array):
            return cls(array.dtype, array.shape, Block(_untouched(array.nbytes), []))  # Zeros, such as a new cache's.
        kept = HostArray(array.dtype, array.shape, Blocks(array.nbytes).take())
        copy_pieces(array, kept._view())
        return kept

    @classmethod
    def writable(cls, value: Stored, is_shared: bool) -> HostArray:
        """In memory that nothing else can see. A value that has such memory, as a restored one may, stays there."""
        if isinstance(value, HostArray) and not is_shared and value.block.memory.flags.writeable:
            return value
        if isinstance(value, np.ndarray) and not is_shared and _is_only_view(value):
            value.flags.writeable = True
            return cls(value.dtype, value.shape, Block(value.reshape(-1).view(np.uint8), []))
        array = viewed(value)
        if array.nbytes not in _KEPT_BY_MALLOC:
            return cls.of(array, must_copy=True)
        kept = cls(array.dtype, array.shape, Block(_touched(array.nbytes), []))
        if not _is_zeros(array):
            copy_pieces(array, kept._view())
        return kept

    def renewed(self) -> HostArray:
        """The same memory once it has been overwritten. It is another object, since an object stands for its values."""
        return HostArray(self.dtype, self.shape, self.block, self.address - self.block.address)

    def _view(self) -> Array:
        return np.ndarray(self.shape, self.dtype, self.block.memory, self.address - self.block.address)

    def page_out(self) -> None:
        """If it is mapped from a file, gives back its memory until it is read again."""
        page_out(self._view())

    def patched(self, indices: Array, rows: Array, in_place: bool) -> Stored:
        if not in_place or not self.block.memory.flags.writeable:
            return HostArray.of(self._view(), must_copy=True).patched(indices, rows, in_place=True)
        self._view().reshape(-1, rows.shape[1])[indices] = rows
        return self

    def to_host(self) -> Array:
        return self._view().copy()

    def viewed(self) -> Array:
        view = self._view()
        if not view.flags.writeable or not view.size:
            return view
        return np.asarray(_Loan(self, view.nbytes)).view(self.dtype).reshape(self.shape)


class MisalignedArray(HostArray):
    """A weight that lies at an odd place in its mapped file, as in older safetensors files, so kernels need a copy.

    It is copied for good only once its address is asked for. One that is only packed needs a copy just for that while.
    """

    __slots__ = ("copy", "mapped")

    def __init__(self, mapped: Array) -> None:
        self.dtype, self.shape, self.mapped = mapped.dtype, mapped.shape, mapped
        self.copy: list[HostArray] = []  # The first counts, if threads make one each.

    def __getattr__(self, name: str) -> object:
        if name not in ("address", "block"):
            raise AttributeError(name)
        self.copy.append(self.aligned())
        del self.copy[1:]
        self.block, self.address = self.copy[0].block, self.copy[0].address
        return getattr(self, name)

    def aligned(self) -> HostArray:
        return self.copy[0] if self.copy else HostArray.of(self.mapped, must_copy=True)

    def _view(self) -> Array:
        return super()._view() if self.copy else self.mapped


def _is_only_view(array: Array) -> bool:
    """Whether it is the one way to its memory, which begins on a cache line."""
    is_only = sys.getrefcount(array.base) == 2  # The array's reference, and this call's.
    owner = array.base
    is_own = isinstance(owner, np.ndarray) and owner.flags.owndata and owner.flags.writeable
    return is_only and is_own and array.flags.c_contiguous and array.ctypes.data % CACHE_LINE == 0
