"""A GGUF file's tensors, with the names and layouts that transformers gives them. Matrices stay as they are stored."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from tfl.graphio.data.gguf.config import ROPE_FACTORS, model_config
from tfl.graphio.data.gguf.families import Family, family_in
from tfl.graphio.data.gguf.header import Header, TensorPlace, contents_of, damaged
from tfl.graphio.data.tensors.file_bytes import page_out
from tfl.graphio.data.tensors.floats import bfloat16
from tfl.graphio.data.tensors.readers import Archive, Array
from tfl.graphio.data.tensors.stored import Storage, StoredTensor
from tfl.graphio.diagnostics import TflError, listed

_FLOATS = ("F32", "F16", "BF16")
_BLOCKS = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def read_gguf(path: Path) -> tuple[Archive, dict[str, StoredTensor]]:
    """All of them as float32, and those that have fewer bits as they are stored."""
    header = Header(path)
    family, config = family_in(header)[1], model_config(header)
    contents = {file: contents_of(file) for file in header.files}
    entries, narrow = {}, {}
    for name, place in header.tensors.items():
        if name == ROPE_FACTORS and "rope_scaling" in config:
            continue
        part, own = _own_name(path, name, family)
        stored = _stored(name, place, contents[place.file], part, family, config.get("head_dim", 0))
        entries[own] = stored.widened
        if family.norms_plus_one and part.endswith("norm"):
            entries[own] = functools.partial(_less_one, stored)
        elif len(place.shape) == 2 and place.type != "F32":
            narrow[own] = stored
    return Archive(str(path), dict(entries), {}), narrow


def _own_name(path: Path, name: str, family: Family) -> tuple[str, str]:
    """Its part of a layer, such as attn_q, and transformers' name for it."""
    found = _NAME.fullmatch(name)
    if not found or not (own := family.tensors.get(f"blk.#.{found[2]}" if found[1] else found[2])):
        message = f"{path} holds the tensor {name[:80]}, which tfl does not compute with"
        raise TflError(message, help="look for the model as safetensors or ONNX", code="unsupported")
    return found[2], f"{own.replace('#', found[1] or '')}.{found[3]}"


def _stored(name: str, place: TensorPlace, contents: Any, part: str, family: Family, depth: int) -> StoredTensor:
    if place.type not in (*_FLOATS, *_BLOCKS):
        help = f"tfl reads {listed([*_FLOATS, *_BLOCKS], most=9)}, so try the model's Q4_K_M or Q8_0 file"
        raise TflError(f"{place.file} holds {name} as {place.type}, which tfl lacks", help=help, code="unsupported")
    is_interleaved = part in family.interleaved
    if len(place.shape) not in (1, 2) or not place.nbytes or (is_interleaved and (depth % 2 or place.shape[0] % depth)):
        raise damaged(place.file, f"its {name} has the shape {list(place.shape)}")
    array = np.frombuffer(contents, np.uint8, place.nbytes, place.offset).reshape(*place.shape[:-1], -1)
    is_transposed, is_float = part in family.transposed and array.ndim == 2, place.type in _FLOATS
    if is_float:
        array = array.view({"F32": np.float32, "F16": np.float16}.get(place.type) or bfloat16())

    def read() -> Array:
        rows = _by_halves(array, depth) if is_interleaved else array
        return rows.T if is_transposed and is_float else rows

    storage = Storage(array.dtype.name) if is_float else Storage(place.type, is_transposed)
    return StoredTensor(storage, place.shape[::-1] if is_transposed else place.shape, read)


def _by_halves(rows: Array, depth: int) -> Array:
    """llama.cpp turns neighbouring pairs of a head, and transformers pairs its two halves."""
    moved: Array = rows.reshape(-1, depth // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
    page_out(rows)
    return moved


def _less_one(stored: StoredTensor) -> Array:
    return np.asarray(stored.widened() - np.float32(1))
