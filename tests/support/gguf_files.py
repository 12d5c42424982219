"""Random tensors in GGML's formats, and GGUF files of tiny models."""

import gguf
import numpy as np

# Where each type's block has its float16 scales.
SCALES = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def random_blocks(rng, name, shape, deviation=1.0):
    """Bytes in which every bit of the codes is random, and the weights that the gguf package makes of them."""
    kind = gguf.GGMLQuantizationType[name]
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0], shape[1] // weights, nbytes), np.uint8)
    usual = {"Q8_0": 74, "Q4_0": 5, "Q5_0": 9, "Q4_K": 250, "Q5_K": 500, "Q6_K": 1400}[name]
    for at in SCALES[name]:
        scales = rng.normal(0, deviation / usual, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    data = blocks.reshape(shape[0], -1)
    return data, gguf.dequantize(data, kind)
