"""Model files that tfl does not read. Each is recognised, so that the error can say how to convert it."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import read_bytes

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
}
# A file inside a zip archive tells them apart. The first that is found counts.
_MEMBERS = {
    "model.weights.h5": "keras",
    "archive_format": "torch program",
    "constants.pkl": "torchscript",
    "data.pkl": "torch",
}
_OLD_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # A pickle of its magic number.


def _archive_format(path: Path) -> str | None:
    import zipfile

    with (
        contextlib.suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError),
        zipfile.ZipFile(path) as file,
    ):
        names = {name.rpartition("/")[2] for name in file.namelist()}
        return next((format for member, format in _MEMBERS.items() if member in names), None)
    return None


def _format_of(path: Path) -> str | None:
    start = read_bytes(path, 8)
    if start.startswith(b"PK\x03\x04"):
        return _archive_format(path)
    if start == b"\x89HDF\r\n\x1a\n":
        return "keras weights" if path.name.lower().endswith(".weights.h5") else "keras"
    if start[4:] == b"TFL3":
        return "tflite"
    if start == _OLD_TORCH:
        return "torch"
    return "pickle" if start[:1] == b"\x80" and path.suffix.lower() in (".pkl", ".pickle", ".joblib") else None


def refuse_other_formats(path: Path) -> None:
    if os.path.isfile(path) and (format := _format_of(path)):
        what, help = _FORMATS[format]
        start, marker, end = help.partition("FILE")
        help = start + shlex.quote(str(path)) + end if marker else help.replace("PATH", repr(str(path)))
        raise TflError(f"{path} is {what}; tfl reads ONNX and TensorFlow models", help=help, code="format")
