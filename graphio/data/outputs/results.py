"""Writes a step's results to a file."""

from __future__ import annotations

import contextlib
import json
import os
import re
import unicodedata
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from tfl.graphio.data.tensors.floats import is_bfloat16, without_bfloat16
from tfl.graphio.data.tensors.literals import json_value, to_json
from tfl.graphio.data.tensors.pieces import pieces_of
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.writer import atomic_file, write_text

RESULT_SUFFIXES = (".npz", ".npy", ".safetensors", ".json", ".csv", ".png", ".jpg", ".jpeg", ".wav")
_MARK = "tfl_results"  # In the metadata of a .safetensors file, which tells it from weights.
# The order of tensors in such a file. The widest come first, so that all are aligned.
_SAFETENSORS_ORDER = ("U64", "I64", "F64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16", "I8", "U8", "BOOL")


def flattened(results: Mapping[str, Any]) -> dict[str, Array]:
    """One entry an array: a list's are `name:0`, `name:1`, ..., and a group has none."""
    arrays: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list):
            arrays |= flattened({f"{name}:{i}": item for i, item in enumerate(value)})
        elif value is not None:
            arrays[name] = value
    return arrays


def write_results(path: str, results: Mapping[str, Any], sample_rate: int = 0) -> None:
    suffix, arrays = Path(path).suffix.lower(), flattened(results)
    if path == "-" or suffix == ".json":
        write_text(path, to_json(results) + "\n")
    elif suffix == ".csv":
        write_text(path, _csv_text(arrays))
    elif suffix == ".safetensors":
        require_no_other_weights(path, _MARK, arrays)
        write_safetensors(path, arrays, {_MARK: "1"})
    elif suffix == ".npz":
        write_npz(path, arrays)
    elif len(arrays) != 1:
        raise TflError(
            f"a {suffix} file holds one tensor, and there are {len(arrays)}",
            help="use .npz, or --fetch one",
            code="output",
        )
    elif suffix == ".wav":
        from tfl.graphio.data.media.sounds import write_wav

        write_wav(path, *arrays.popitem(), sample_rate)
    elif suffix != ".npy":
        from tfl.graphio.data.media.pictures import write_picture

        write_picture(path, *arrays.popitem())
    else:
        with atomic_file(path) as file:  # Given a real file, numpy writes from C and misses an error at its end.
            np.save(SimpleNamespace(write=file.write), _storable(*arrays.values()), allow_pickle=False)


def _storable(array: Array) -> Array:
    return np.array(array.tolist(), str).reshape(array.shape) if array.dtype.kind == "T" else without_bfloat16(array)


def write_npz(path: str | Path, arrays: Mapping[str, Array], is_update: bool = False) -> None:
    """Not by np.savez, whose keywords a tensor's name could collide with."""
    with atomic_file(path, is_update) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array), allow_pickle=False)


def contents_of(path: str | Path) -> tuple[set[str], dict[str, str]] | None:
    """The names and metadata of the .safetensors file that an output would replace, which makes it no input."""
    import safetensors

    with contextlib.suppress(safetensors.SafetensorError, OSError):
        if os.path.isfile(path):
            with safetensors.safe_open(path, "numpy") as file:
                return set(file.keys()), dict(file.metadata() or {})
    return None


def weights_error(path: str | Path) -> TflError:
    help = "choose another name for the output, or remove that file first"
    return TflError(f"writing {path} would replace another model's weights", help=help, code="file")


def require_no_other_weights(path: str | Path, mark: str, names: Collection[str]) -> None:
    """An unmarked file may go if it has nothing but tensors of these names, as an earlier result has."""
    if (old := contents_of(path)) and mark not in old[1] and (old[1] or not old[0] <= set(names)):
        raise weights_error(path)


def write_safetensors(
    path: str | Path, arrays: Mapping[str, Array], metadata: dict[str, str] | None = None, is_update: bool = False
) -> None:
    """By hand, because the library's writer first builds the whole file in memory, twice."""
    if texts := [name for name, array in arrays.items() if array.dtype.kind == "T"]:
        raise TflError(
            f"a .safetensors file cannot hold the text of {listed(texts)}", help="use .npz or .json", code="output"
        )
    kinds = {name: _safetensors_type(array) for name, array in arrays.items()}
    names = sorted(arrays, key=lambda name: (_SAFETENSORS_ORDER.index(kinds[name]), name))
    header: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for name in names:
        start, end = end, end + arrays[name].nbytes
        header[name] = {"dtype": kinds[name], "shape": arrays[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with atomic_file(path, is_update) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for piece in (piece for name in names for piece in pieces_of(arrays[name])):
            little = piece if is_bfloat16(piece.dtype) else piece.astype(piece.dtype.newbyteorder("<"), copy=False)
            file.write(little.view(np.uint8).data)


def _safetensors_type(array: Array) -> str:
    if is_bfloat16(array.dtype):
        return "BF16"
    return "BOOL" if array.dtype.kind == "b" else f"{array.dtype.kind.upper()}{8 * array.dtype.itemsize}"


def without_formula(text: str) -> str:
    """Keeps a spreadsheet from taking text for a formula."""
    is_risky = unicodedata.normalize("NFKC", text.lstrip()[:1]) in ("=", "+", "-", "@") or text[:1] in ("\t", "\r")
    return "'" + text if is_risky else text


def text_cell(text: str) -> str:
    """Safe in a spreadsheet, whichever delimiter it expects."""
    text = without_formula(text)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;\t\r\n"]|^$', text) else text


def _csv_text(arrays: Mapping[str, Array]) -> str:
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) > 1:
        found = listed(f"{name} has {length}" for name, length in lengths.items())
        raise TflError(
            f"a table needs equally many rows of each result, and {found}", help="use .npz or .json", code="output"
        )
    count, header, columns = next(iter(lengths.values()), 1), [], []
    for name, array in arrays.items():
        array = array if array.ndim else np.broadcast_to(array, (count,))
        for index in np.ndindex(array.shape[1:]):
            header.append(text_cell("_".join([name, *map(str, index)])))
            cells = json_value(array[(slice(None), *index)])
            spell = {"T": text_cell, "b": lambda cell: str(cell).lower()}.get(array.dtype.kind, str)
            columns.append(list(map(spell, cells)))
    return "".join(",".join(row) + "\n" for row in (header, *zip(*columns, strict=True)))
