"""IDX, .npy, .npz and .safetensors files, and checkpoints."""

import functools
import io
import json
import math
import struct
import zipfile

from fuzzing.cases import Case
from fuzzing.graphs import FIXTURES
from fuzzing.mutations import damaged, rearranged, sometimes
from fuzzing.tables import reading_case
from tfl.graphio.data.checkpoints import checksum
from tfl.graphio.data.tensors.readers import read_archive

_SIZES = [0, 1, 1, 2, 2, 3, 3, 6, 2**16, 2**31, 2**32 - 1]
_NPY_TYPES = [
    "<f4",
    ">f8",
    "<f2",
    "<f16",
    "<i8",
    ">u2",
    "|b1",
    "<U1",
    ">U2",
    "|S2",
    "<U0",
    "|O",
    "<c8",
    "<M8[s]",
    "|V4",
]
_SAFETENSORS_TYPES = ["F32", "F64", "F16", "BF16", "BOOL", "I64", "U8", "U64", "F8_E4M3"]
_STATE_KEYS = [
    "step",
    "seed",
    "position",
    "averages",
    "classes",
    "unset",
    "run",
    "set",
    "strings",
    "state",
    "0",
    "species",
]
_CHECKPOINT = FIXTURES / "run/checkpoints/step-00000003.safetensors"


def _shape_and_data(rng, item_size):
    shape = rng.choice([[3, 2], [3, 2], [3], [rng.choice(_SIZES) for _ in range(rng.choice([0, 1, 2, 3, 17, 255]))]])
    size = min(math.prod(shape), 500) * item_size
    return shape, rng.choice([rng.randbytes(size), bytes(rng.choice([0, 0, 0, 1]) for _ in range(size))])


def _source(rng, name):
    options = {"columns": [rng.randrange(3)], "window": rng.choice([1, 2, 2**40]), "key": "x"}
    return {"file": name, **{key: value for key, value in options.items() if sometimes(rng, 0.1)}}


def _perhaps_damaged(rng, data):
    return damaged(rng, data) if sometimes(rng, 0.4) else data


def idx_case(rng):
    code, item_size = rng.choice([(8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8), (rng.randrange(256), 1)])
    shape, data = _shape_and_data(rng, item_size)
    data = bytes([0, 0, code, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + data
    return reading_case(rng, "images-idx3-ubyte", _perhaps_damaged(rng, data), _source(rng, "images-idx3-ubyte"))


def _npy(rng):
    shape, data = _shape_and_data(rng, 8)
    header = {"descr": rng.choice(_NPY_TYPES), "fortran_order": sometimes(rng, 0.2), "shape": shape}
    header = rearranged(rng, header, values=_NPY_TYPES) if sometimes(rng, 0.3) else header
    text = repr({key: tuple(v) if key == "shape" and isinstance(v, list) else v for key, v in header.items()}).encode()
    start = rng.choice([b"\1\0" + struct.pack("<H", len(text)), b"\2\0" + struct.pack("<I", len(text))])
    return b"\x93NUMPY" + start + text + data


def _npz(rng):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in rng.choice([["x.npy"]] * 5 + [[], ["x.npy", "../é.npy"], ["data.pkl"]]):
            method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED] * 4 + [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
            archive.writestr(zipfile.ZipInfo(name), _npy(rng), method)
    return file.getvalue()


def _framed(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def _safetensors(rng):
    shape, data = _shape_and_data(rng, rng.choice([1, 2, 4, 4, 8]))
    header = {"x": {"dtype": rng.choice(_SAFETENSORS_TYPES), "shape": shape, "data_offsets": [0, len(data)]}}
    return _framed(rearranged(rng, header, ["__metadata__", "tfl"]) if sometimes(rng, 0.4) else header, data)


@functools.cache
def _sound_checkpoint():
    data, archive = _CHECKPOINT.read_bytes(), read_archive(_CHECKPOINT)
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), data[start:], {name: archive.get(name) for name in archive.entries}


def _checkpoint(rng):
    """Most have a checksum that fits, so that what they say is believed."""
    header, data, tensors = _sound_checkpoint()
    record = {key: value for key, value in json.loads(header["__metadata__"]["tfl"]).items() if key != "checksum"}
    if sometimes(rng, 0.3):
        header = rearranged(rng, header, values=_SAFETENSORS_TYPES)
        return _framed(
            {key: value for key, value in header.items() if key != "__metadata__" or rng.random() < 0.5}, data
        )
    if sometimes(rng, 0.3):
        name, header, tensors = rng.choice(sorted(tensors)), dict(header), dict(tensors)
        shape, dtype = rng.choice([[-1], [1, -1]]), rng.choice([("F32", "<f4"), ("I32", "<i4"), ("F16", "<f2")])
        tensors[name] = tensors[name].reshape(-1).view(dtype[1]).reshape(shape)
        header[name] = header[name] | {"dtype": dtype[0], "shape": tensors[name].shape}
    else:
        record = rearranged(rng, record, _STATE_KEYS)
    signed = json.dumps(record | {"checksum": checksum(tensors, record)})
    data = _framed(header | {"__metadata__": {"tfl": signed}}, data)
    return damaged(rng, data) if sometimes(rng, 0.1) else data


def _checkpoint_case(rng):
    name, graph = f"run/checkpoints/{_CHECKPOINT.name}", ["model.yaml", "--device", "numpy"]
    flowers = "flower=@{file: flowers.csv, columns: [length, width]}"
    species = "species=@{file: flowers.csv, columns: [species]}"
    command = rng.choice(
        [
            ["train", *graph, "--out", "run", "--resume", "--steps", "5"],
            ["train", *graph, "--out", "run", "--resume", "--steps", "5"],
            ["eval", *graph, "--restore", "run"],
            ["run", *graph, "--restore", name, "--feed", flowers, "--feed", species, "--save", "s.safetensors"],
            ["show", name, *rng.choice([[], ["--json"]])],
        ]
    )
    files = {name: (FIXTURES / name).read_bytes() for name in ("model.yaml", "layers.yaml", "flowers.csv")}
    return Case(files | {name: _checkpoint(rng)}, command)


def checkpoint_case(rng):
    if sometimes(rng, 0.2):
        return _checkpoint_case(rng)
    suffix, make = rng.choice([(".npy", _npy), (".npz", _npz), (".safetensors", _safetensors)])
    name = f"t{suffix}"
    case = reading_case(rng, name, _perhaps_damaged(rng, make(rng)), _source(rng, name))
    run = ["run", "g.json", "--device", "numpy"]
    command = rng.choice(
        [
            *[case.command] * 3,
            ["show", name],
            [*run, "--fetch", "x", "--feed", name],
            [*run, "--fetch", "x", "--set", f"x=load('{name}')", "--set", "loss=0.0"],
            [*run, "--fetch", "x", "--set", "x=variable(zeros([3, 2]))", "--set", "loss=0.0", "--restore", name],
        ]
    )
    return case._replace(command=command)
