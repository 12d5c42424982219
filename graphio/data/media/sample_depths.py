"""Brings a picture's samples to 8 bits as its file defines them, where Pillow gives only the stored numbers."""

from __future__ import annotations

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as Tiff
from PIL.PngImagePlugin import PngImageFile

from tfl.graphio.diagnostics import TflError

_SIGNED, _WHITE_IS_ZERO, _IN_PLANES = 2, 0, 2  # Values of TIFF's tags.
_PNG_GREY_STEPS = {"L;2": 85, "L;4": 17}  # Pillow scales such pixels to 255, but not the value that is transparent.


def unreadable(path: str, cause: str) -> TflError:
    help = "save it as one picture of 8 or 16 unsigned bits, or give its numbers as .npy"
    return TflError(f"the picture {path} {cause}", help=help, code="data")


def with_8_bits(image: Image.Image, path: str) -> Image.Image:
    """`image` has been opened and not yet loaded."""
    bits, is_inverted = 16, False
    if isinstance(image, Tiff.TiffImageFile):
        bits = max(image.tag_v2.get(Tiff.BITSPERSAMPLE, (1,)))
        is_inverted = image.tag_v2.get(Tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        if cause := _tiff_fault(image, bits):
            raise unreadable(path, cause)
    elif isinstance(image, PngImageFile) and "transparency" in image.info:
        stored = str(image.tile[0][3])
        if stored == "RGB;16B":  # Pillow drops the low bytes, which tell that colour from its neighbours.
            raise unreadable(path, "has 16-bit colours of which one is transparent")
        if stored in _PNG_GREY_STEPS and image.info["transparency"] < _PNG_GREY_STEPS[stored]:
            image.info["transparency"] *= _PNG_GREY_STEPS[stored]
    if not image.mode.startswith("I"):
        return image
    samples = np.asarray(image)
    levels = np.rint(samples * (255 / (2**bits - 1))).astype(np.uint8)
    grey = Image.fromarray(255 - levels if is_inverted else levels)
    if "exif" in image.info:
        grey.info["exif"] = image.info["exif"]
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return grey


def _tiff_fault(image: Tiff.TiffImageFile, bits: int) -> str | None:
    tags, size = image.tag_v2, image.size
    if image.mode == "F":
        return "holds floats, which have no agreed black and white"
    if _SIGNED in tags.get(Tiff.SAMPLEFORMAT, ()) or bits > 16:
        return f"holds {'signed' if bits <= 16 else f'{bits}-bit'} samples, which have no agreed black and white"
    is_in_planes = tags.get(Tiff.PLANAR_CONFIGURATION) == _IN_PLANES and tags.get(Tiff.SAMPLESPERPIXEL, 1) > 1
    if is_in_planes and bits > 8 and image.info["compression"] == "raw":  # Pillow would take each byte for a sample.
        return f"has uncompressed planes of {bits} bits"
    if image.is_animated:
        image.seek(1)
        if image.size == size:  # A smaller page is a preview.
            return "is a stack of pages"
        image.seek(0)
    return None
