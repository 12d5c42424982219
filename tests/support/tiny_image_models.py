"""Tiny image models with unusual settings, and awkward pictures for them."""

from pathlib import Path

import numpy as np
from PIL import Image

from support.tiny_models import write_files, write_model

_LABELS = {"id2label": dict(enumerate(["cat", "dog, old", "é"]))}
_VIT = {
    "model_type": "vit",
    "hidden_size": 12,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "intermediate_size": 20,
}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}
# A config.json and a preprocessor_config.json.
CASES = {
    "vit": (
        _VIT | _LABELS | {"architectures": ["ViTForImageClassification"], "image_size": [16, 24], "patch_size": 8},
        {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": 16, "width": 24},
            "image_mean": [0.4, 0.5, 0.6],
        },
    ),
    "vit of several labels, cropped": (
        _VIT
        | _LABELS
        | {"architectures": ["ViTForImageClassification"], "image_size": 15, "patch_size": 4, "qkv_bias": False}
        | {"problem_type": "multi_label_classification", "hidden_act": "gelu_new", "layer_norm_eps": 0.1},
        {"feature_extractor_type": "DeiTFeatureExtractor", "size": 18, "crop_size": 15, "resample": 1},
    ),
    "resnet": (
        _RESNET | _LABELS | {"architectures": ["ResNetForImageClassification"], "downsample_in_bottleneck": True},
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 33, "crop_pct": 0.8},
    ),
    "resnet of basic layers, padded": (
        _RESNET
        | _LABELS
        | {"architectures": ["ResNetForImageClassification"], "layer_type": "basic", "hidden_act": "silu"}
        | {"downsample_in_first_stage": True},
        {
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": 30},
            "crop_size": {"height": 35, "width": 28},
        },
    ),
}


def write_case(folder, name):
    config, preprocessor = CASES[name]
    weights = write_model(folder, config, files={"preprocessor_config.json": preprocessor})
    variances = {name: np.abs(x) + 1 for name, x in weights.items() if name.endswith("running_var")}
    write_files(folder, {"model.safetensors": weights | variances})


def write_pictures(folder):
    """Gives their paths, in the order in which a folder is read."""
    Path(folder).mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 4), np.uint8)
    picture, turned = Image.fromarray(pixels).resize((71, 43), Image.Resampling.NEAREST), Image.Exif()
    turned[0x0112] = 6
    picture.save(Path(folder, "alpha.png"))
    picture.convert("L").save(Path(folder, "grey.png"))
    picture.convert("RGB").resize((5, 3), Image.Resampling.NEAREST).save(Path(folder, "small.bmp"))
    picture.convert("RGB").save(Path(folder, "turned.png"), exif=turned)
    return sorted(map(str, Path(folder).iterdir()))
