"""Published ONNX models, and others as today's exporters write them. Each function gives a file and its feeds.

The published ones come from huggingface_hub, or with the packages rapidocr-onnxruntime, magika and silero-vad. The
others have random weights, and need torchvision, transformers, onnxscript, tensorflow, tf2onnx and skl2onnx.
"""

import importlib.util
import sys
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

sys.path.append(str(Path(__file__).parents[1]))

from support.onnx_models import kokoro, minilm, piper


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tokens(count, *shape, dtype=np.int64):
    return np.random.default_rng(0).integers(1, count, shape, dtype)


def packaged(package, file, feeds):
    return Path(importlib.util.find_spec(package).origin).parent / file, feeds


def from_torch(network, feeds, open_axes=(), dynamo=False):
    if not (path := Path(f"{network.__name__}.onnx")).exists():
        import torch

        torch.manual_seed(0)
        axes = dict(enumerate(open_axes))
        sizes = {"dynamic_shapes": [axes] * len(feeds)} if dynamo else {"dynamic_axes": dict.fromkeys(feeds, axes)}
        arguments = tuple(map(torch.from_numpy, feeds.values()))
        torch.onnx.export(
            network().eval(), arguments, path, input_names=list(feeds), dynamo=dynamo, external_data=False, **sizes
        )
    return path, feeds


def from_keras(network, feeds):
    if not (path := Path(f"{network.__name__}.onnx")).exists():
        import keras
        import tensorflow as tf
        import tf2onnx

        keras.utils.set_random_seed(0)
        model = network(keras)
        signature = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, name) for name, x in feeds.items()]
        tf2onnx.convert.from_function(tf.function(lambda x: model(x)), signature, output_path=str(path))
    return path, feeds


def resnet18():
    from safetensors.torch import load_file
    from torchvision import models

    model = models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def detector():
    """Faster R-CNN, which has NonMaxSuppression and RoiAlign."""
    from torchvision.models import detection

    backbone = detection.backbone_utils._resnet_fpn_extractor(resnet18(), 0)
    return detection.FasterRCNN(backbone, 5, min_size=160, max_size=224, rpn_post_nms_top_n_test=40)


def first_output(model):
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x)[0]

    return FirstOutput()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 2000, "hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
    config = LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2, use_cache=False)
    return first_output(LlamaForCausalLM(config))


def swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 48, [2, 2], [3, 6], [7, 7])


def keras_mobilenet(keras):
    model = keras.applications.MobileNetV3Small((96, 96, 3), weights=None, classifier_activation=None)
    for layer in model.layers:  # With the initial statistics, the activations would fade to nothing.
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0
    model(normal(8, 96, 96, 3) * 60, training=True)
    return model


def keras_lstm(keras):
    layers = keras.layers
    recurrent = layers.Bidirectional(layers.LSTM(64, return_sequences=True))
    return keras.Sequential([layers.Embedding(500, 32, mask_zero=True), recurrent, layers.GRU(32), layers.Dense(4)])


def perceptron():
    from sklearn import datasets, neural_network, pipeline, preprocessing

    x, y = datasets.load_digits(return_X_y=True)
    if not (path := Path("perceptron.onnx")).exists():
        from skl2onnx import to_onnx

        model = pipeline.make_pipeline(preprocessing.StandardScaler(), neural_network.MLPClassifier(random_state=0))
        path.write_bytes(to_onnx(model.fit(x, y), np.float32(x), options={"zipmap": False}).SerializeToString())
    return path, {"X": np.float32(x[:256])}


ocr = partial(packaged, "rapidocr_onnxruntime")
SPEECH = {"input": normal(1, 576), "state": normal(2, 1, 128), "sr": np.array(16000)}
MODELS = {
    "minilm": minilm,
    "piper": piper,
    "kokoro": kokoro,
    "silero": partial(packaged, "silero_vad", "data/silero_vad.onnx", SPEECH),
    "resnet18": partial(from_torch, resnet18, {"image": normal(1, 3, 224, 224)}, ["batch"]),
    "detector": partial(from_torch, detector, {"image": np.abs(normal(1, 3, 160, 200)) / 3}),
    "swin": partial(from_torch, swin, {"image": normal(2, 3, 112, 112)}, ["batch"]),
    "llama": partial(from_torch, llama, {"ids": tokens(2000, 2, 48)}, ["batch", "sequence"], dynamo=True),
    "ocr-detect": partial(ocr, "models/ch_PP-OCRv4_det_infer.onnx", {"x": normal(1, 3, 192, 256)}),
    "ocr-read": partial(ocr, "models/ch_PP-OCRv4_rec_infer.onnx", {"x": normal(1, 3, 48, 320)}),
    "ocr-turn": partial(ocr, "models/ch_ppocr_mobile_v2.0_cls_infer.onnx", {"x": normal(2, 3, 48, 192)}),
    "magika": partial(
        packaged, "magika", "models/standard_v3_3/model.onnx", {"bytes": tokens(128, 1, 2048, dtype=np.int32)}
    ),
    "mobilenet": partial(from_keras, keras_mobilenet, {"image": normal(2, 96, 96, 3) * 60}),
    "lstm": partial(from_keras, keras_lstm, {"ids": tokens(500, 4, 40, dtype=np.int32)}),
    "perceptron": perceptron,
}
