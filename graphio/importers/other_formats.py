"""Files that are given as the model and are none that tfl reads. The error says what each is, and what to do."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from pathlib import Path

from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import is_gguf, read_bytes
from tfl.graphio.importers.formats import is_model_file

_KERAS = "import keras, sys; keras.saving.load_model(sys.argv[1], compile=False).export('exported')"
_TORCH_SCRIPT = (
    "import torch, sys; "
    "torch.onnx.export(torch.jit.load(sys.argv[1]), (torch.zeros(1, 3, 224, 224),), 'model.onnx', dynamo=False)"
)
_TORCH_PROGRAM = "import torch, sys; torch.onnx.export(torch.export.load(sys.argv[1]), f='model.onnx')"
_FROM_KERAS = f'write it as the SavedModel folder `exported`: python -c "{_KERAS}" FILE'

# What each is, and how to convert it.
_FORMATS = {
    "keras": ("a Keras model", _FROM_KERAS),
    "keras weights": (
        "Keras weights without their model",
        "build the model in Python, then write a SavedModel: model.load_weights(PATH); model.export('exported')",
    ),
    "tflite": (
        "a TensorFlow Lite model",
        "convert it to ONNX: pip install tf2onnx; python -m tf2onnx.convert --tflite FILE --output model.onnx",
    ),
    "torchscript": (
        "a TorchScript model",
        f'convert it to ONNX, with the shape of its own input: python -c "{_TORCH_SCRIPT}" FILE',
    ),
    "torch program": (
        "an exported PyTorch program",
        f'convert it to ONNX: pip install onnxscript; python -c "{_TORCH_PROGRAM}" FILE',
    ),
    "torch": (
        "a PyTorch checkpoint, which needs the model's Python code",
        "build the model in Python, then convert it to ONNX: model.load_state_dict(torch.load(PATH)); "
        "torch.onnx.export(model.eval(), (example_input,), 'model.onnx')",
    ),
    "pickle": (
        "a Python pickle, which could run code",
        "if it is a scikit-learn model that you trust, convert it to ONNX: "
        "onnx.save(skl2onnx.to_onnx(joblib.load(PATH), example_rows), 'model.onnx')",
    ),
    "ort": ("a model in onnxruntime's own format", "name the .onnx file that it was made from"),
    "booster": (
        "an XGBoost or LightGBM model",
        "convert it to ONNX with onnxmltools.convert_xgboost or onnxmltools.convert_lightgbm",
    ),
    "unnamed onnx": ("probably an ONNX model under another suffix", "rename it to end in .onnx"),
}
_RESTORE = "name the graph, and add --restore FILE"
_PREDICT = "name the model first, as in: tfl predict MODEL FILE"
# What holds no model at all.
_DATA = {
    "safetensors": ("a safetensors file, which holds weights", _RESTORE),
    "shards": ("an index of safetensors files, which hold weights", _RESTORE),
    "npz": ("an .npz file, which holds arrays", f"{_RESTORE} for weights, or --feed for inputs"),
    "array": ("an array", "name the model first, as in: tfl run MODEL --feed NAME=@FILE"),
    "picture": ("a picture", _PREDICT),
    "sound": ("a sound", _PREDICT),
    "table": ("a table", _PREDICT),
    "tokenizer": ("a tokenizer", "name the model first, and add --tokenizer FILE"),
    "config": ("a Hugging Face model's configuration", "name the folder that it lies in"),
    "packed": ("a compressed file or an archive", "unpack it, and name the model that it holds"),
    "pointer": ("a Git LFS pointer", "fetch the file itself: git lfs pull"),
}
# How each begins. The first that matches counts.
_SIGNATURES = {
    rb"\x89HDF\r\n\x1a\n": "keras",
    rb"....TFL3": "tflite",
    rb"....ORTM": "ort",
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "torch",  # A pickle of its magic number.
    rb'\{(\s*"learner"|L\0{7}\x07learner)|tree\r?\nversion=': "booster",
    rb"....\0{4}\{": "safetensors",
    rb"\x80[\x02-\x05]": "pickle",
    rb"\x93NUMPY|\0\0[\x08-\x0e]": "array",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM....\0{4}|II[*+]\0|MM\0[*+]|RIFF....WEBP": "picture",
    rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]": "sound",
    rb"PAR1|ARROW1|SQLite format": "table",
    rb"PK\x03\x04|\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar\0": "packed",
    rb"version https://git-lfs": "pointer",
    # A graph may be JSON too, and have any name.
    rb'(?!.*"(nodes|blocks|include)")\s*\{.*"weight_map"': "shards",
    rb'(?!.*"(nodes|blocks|include)")\s*\{.*"added_tokens"': "tokenizer",
    rb'(?!.*"(nodes|blocks|include)")\s*\{.*"(model_type|architectures)"': "config",
}
_SIGNATURE_BYTES = 4096
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".xls")
_ONNX_SIGNATURE = rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x3a]"  # Its IR version, and the tag of a later field.
# A file inside a zip archive tells them apart. The first that is found counts.
_MEMBERS = {
    "model.weights.h5": "keras",
    "archive_format": "torch program",
    "constants.pkl": "torchscript",
    "data.pkl": "torch",
    "workbook.xml": "table",
    "metrics.jsonl": "packed",  # A training folder, whose graph may load arrays.
    ".npy": "npz",
}


def _archive_format(path: Path) -> str | None:
    import zipfile

    with (
        contextlib.suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError),
        zipfile.ZipFile(path) as file,
    ):
        names = {part for name in map(Path, file.namelist()) for part in (name.name, name.suffix)}
        return next((format for member, format in _MEMBERS.items() if member in names), None)
    return None


def _format_of(path: Path) -> str | None:
    if not os.path.isfile(path):
        return None
    start = read_bytes(path, _SIGNATURE_BYTES)
    format = next((format for pattern, format in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)
    if format == "packed":
        return _archive_format(path) or format
    if format == "keras" and path.name.lower().endswith(".weights.h5"):
        return "keras weights"
    if re.match(_ONNX_SIGNATURE, start) and not format and not is_model_file(path):
        return "unnamed onnx"
    return format or ("table" if path.suffix.lower() in _TABLE_SUFFIXES else None)


def holds_model(path: Path) -> bool:
    """Or may hold its weights."""
    is_readable = is_gguf(path) or (path.is_file() and is_model_file(path))
    return is_readable or _format_of(path) in (*_FORMATS, "safetensors", "shards", "npz")


def refuse_other_formats(path: Path) -> None:
    """Another tool's model."""
    _refuse(path, _FORMATS, "; tfl reads ONNX and TensorFlow models")


def refuse_data(path: Path) -> None:
    _refuse(path, _DATA, ", and not a graph")


def _refuse(path: Path, formats: dict[str, tuple[str, str]], ending: str) -> None:
    if found := formats.get(_format_of(path) or ""):
        what, help = found
        start, marker, end = help.partition("FILE")
        help = start + shlex.quote(str(path)) + end if marker else help.replace("PATH", repr(str(path)))
        raise TflError(f"{path} is {what}{ending}", help=help, code="format")
