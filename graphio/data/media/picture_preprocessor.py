"""Makes a picture into a published model's input, as its preprocessor_config.json describes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.limits import MAX_PICTURE_PIXELS

_BILINEAR, _BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_USUAL: dict[str, Any] = {
    "do_resize": True,
    "do_center_crop": False,
    "do_rescale": True,
    "do_normalize": True,
    "resample": _BICUBIC,
    "crop_size": 224,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_AS_CLIP = {
    "size": 224,
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# What each kind takes for the settings that its file leaves out.
_KINDS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "default_to_square": True, "resample": _BILINEAR},
    "DeiT": {"size": 256, "default_to_square": True, "do_center_crop": True},
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Bit": _AS_CLIP,
    "CLIP": _AS_CLIP,
}
_HARMLESS = ("do_convert_rgb",)  # Every picture is converted.
_LEAST_WARPED = 384  # From this side on, ConvNext's kind stretches a picture to a square and crops nothing.

Size = tuple[int, int]  # Width and height, as Pillow has them.


class PicturePreprocessor:
    def __init__(self, settings: Mapping[str, Any], file: str) -> None:
        self.file = file
        name = str(settings.get("image_processor_type") or settings.get("feature_extractor_type") or "ViT")
        self.kind = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", name)
        if self.kind not in _KINDS:
            message = f"{file} is for the preprocessor {name[:60]}, and tfl knows those of {listed(_KINDS)}"
            raise TflError(message, code="unsupported")
        self.settings = (
            _USUAL | _KINDS[self.kind] | {key: value for key, value in settings.items() if value is not None}
        )
        for key in (key for key, value in self.settings.items() if key.startswith("do_") and value):
            if key not in (*_USUAL, *_HARMLESS):
                raise TflError(f"{file} has {key}, which tfl does not compute", code="unsupported")
        if self.settings["resample"] not in list(Image.Resampling):
            raise self._wrong("resample", "one of Pillow's filters, from 0 to 5")

    def __call__(self, image: Image.Image) -> Array:
        """[channels, height, width]"""
        settings = self.settings
        if settings["do_resize"]:
            image = self._resized(image)
        if settings["do_center_crop"]:
            image = _middle(image, self._fixed_size("crop_size", is_square=True) or image.size)
        pixels = np.atleast_3d(np.asarray(image, np.float64))
        if settings["do_rescale"]:
            pixels = pixels * self._numbers("rescale_factor", 1)
        if settings["do_normalize"]:
            mean, deviation = (self._numbers(key, pixels.shape[2]) for key in ("image_mean", "image_std"))
            pixels = (pixels - mean) / deviation
        return pixels.astype(np.float32).transpose(2, 0, 1)

    def _resized(self, image: Image.Image) -> Image.Image:
        resample, size = self.settings["resample"], self.settings["size"]
        if fixed := self._fixed_size("size", self.settings["default_to_square"]):
            return image.resize(fixed, resample)
        side = self._side(size["shortest_edge"] if isinstance(size, dict) else size, "size")
        if self.kind != "ConvNext":
            return image.resize(_with_shortest(image.size, side), resample)
        if side >= _LEAST_WARPED:
            return image.resize((side, side), resample)
        (share,) = self._numbers("crop_pct", 1)
        if not 0 < share <= 1:
            raise self._wrong("crop_pct", "above 0 and at most 1")
        return _middle(image.resize(_with_shortest(image.size, int(side / share)), resample), (side, side))

    def _fixed_size(self, key: str, is_square: bool) -> Size | None:
        """None if the setting gives only the shorter side."""
        size = self.settings[key]
        size = dict(zip(("height", "width"), size, strict=False)) if isinstance(size, list) else size
        if not isinstance(size, dict):
            return (self._side(size, key),) * 2 if is_square else None
        given = {name for name, side in size.items() if side is not None}
        if given == {"height", "width"}:
            return self._side(size["width"], key), self._side(size["height"], key)
        if given != {"shortest_edge"} or key != "size":
            raise self._wrong(key, "a number, or a height and a width" + ", or a shortest_edge" * (key == "size"))
        return None

    def _side(self, side: object, key: str) -> int:
        if type(side) is not int or not 0 < side * abs(side) <= MAX_PICTURE_PIXELS:
            raise self._wrong(key, "in whole pixels, and within the limit for a picture")
        return side

    def _numbers(self, key: str, channels: int) -> Array:
        given = self.settings[key] if isinstance(self.settings[key], list) else [self.settings[key]]
        if len(given) not in (1, channels) or not all(type(number) in (int, float) for number in given):
            raise self._wrong(key, "a number" + f", or {channels} of them" * (channels > 1))
        return np.array(given, np.float64)

    def _wrong(self, key: str, wanted: str) -> TflError:
        return TflError(f"{key} is {str(self.settings[key])[:60]} in {self.file}, and must be {wanted}", code="data")


def _with_shortest(size: Size, side: int) -> Size:
    width, height = size
    resized = (side, int(side * height / width)) if width <= height else (int(side * width / height), side)
    if resized[0] * resized[1] > MAX_PICTURE_PIXELS:
        raise TflError(f"a picture of {width} x {height} pixels is too thin to resize", code="limit")
    return resized


def _middle(image: Image.Image, size: Size) -> Image.Image:
    """What lies outside a smaller picture is black."""
    left, top = ((own - wanted) // 2 for own, wanted in zip(image.size, size, strict=True))
    return image.crop((left, top, left + size[0], top + size[1]))
