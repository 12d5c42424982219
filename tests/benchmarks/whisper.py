"""Times Whisper beside its ONNX export in onnxruntime, both greedy and in float32.

    pip install torch transformers onnx onnxruntime
    python tests/benchmarks/whisper.py MODEL_FOLDER [--tokens 64] [--work FOLDER]

The export is made from transformers' model, in two files: the encoder with the keys and values that it gives each
layer, and one step of the decoder with its cache. Each side has a process of its own, and they take turns. A time is
the best of the rounds. Both decode the same spectrogram of noise without stopping, and must choose the same tokens.
"""

import argparse
import json
import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
from hardware import print_devices

ROUNDS, RUNS = 3, 3


def export(model_folder, work):
    import torch
    from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(model_folder, dtype=torch.float32).eval()
    config, layers = model.config, model.model.decoder.layers
    heads, depth = config.decoder_attention_heads, config.d_model // config.decoder_attention_heads

    class Part(torch.nn.Module):
        def __init__(self, forward):
            super().__init__()
            self.model, self.forward = model, forward

    def encode(features):
        memory = model.model.encoder(features).last_hidden_state
        products = [of(memory) for layer in layers for of in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)]
        return [x.view(1, -1, heads, depth).transpose(1, 2) for x in products]

    def step(token, position, *tensors):
        own, cross = DynamicCache(), DynamicCache()
        for cache, flat in ((own, tensors[: 2 * len(layers)]), (cross, tensors[2 * len(layers) :])):
            for i in range(len(layers)):
                cache.update(flat[2 * i][:, :, :0], flat[2 * i + 1][:, :, :0], i)
                cache.layers[i].keys, cache.layers[i].values = flat[2 * i : 2 * i + 2]  # Or each step would copy them.
        cache = EncoderDecoderCache(own, cross)
        cache.is_updated = dict.fromkeys(range(len(layers)), True)
        memory = torch.zeros(1, 1, config.d_model)  # Unused, since its keys and values are in the cache.
        hidden = model.model.decoder(token, None, memory, past_key_values=cache, position_ids=position)[0]
        return [model.proj_out(hidden), *(x for layer in own.layers for x in (layer.keys, layer.values))]

    features, token = torch.zeros(1, config.num_mel_bins, 3000), torch.zeros(1, 1, dtype=torch.int64)
    past, cross = ([f"{kind}{i}" for i in range(2 * len(layers))] for kind in ("past", "cross"))
    with torch.no_grad():
        torch.onnx.export(Part(encode), (features,), work / "encoder.onnx", input_names=["features"], dynamo=False)
        examples = (token, token + 3, *(torch.zeros(1, heads, 3, depth) for _ in past), *encode(features))
        names, axes = ["token", "position", *past, *cross], {name: {2: "earlier"} for name in past}
        torch.onnx.export(Part(step), examples, work / "step.onnx", input_names=names, dynamic_axes=axes, dynamo=False)


def in_onnxruntime(model_folder, work):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    encoder, step = (onnxruntime.InferenceSession(work / name, options) for name in ("encoder.onnx", "step.onnx"))
    names = [feed.name for feed in step.get_inputs()]

    def decode(cross, tokens, count):
        past = [x[:, :, :0] for x in cross]
        for position in range(count):
            feeds = [np.array([tokens[-1:]]), np.array([[position]]), *past, *cross]
            logits, *past = step.run(None, dict(zip(names, feeds, strict=True)))
            tokens.append(int(logits.argmax()))
        return tokens

    return lambda features: encoder.run(None, {"features": features}), decode


def in_tfl(model_folder, work):
    from tfl import api
    from tfl.engine.inference.decoding.decoder import Decoder, Sequences

    session = api.load(model_folder)._session
    decoder, placeholder = Decoder(session), session.graph.find("input_features")

    def decode(encoded, tokens, count):
        sequences = Sequences(decoder, encoded, 1)
        for _ in range(count):
            tokens.append(int(sequences.extend(tokens[-1:]).logits.argmax()))
        return tokens

    return lambda features: decoder.encode({placeholder: features}), decode


def measure(side, model_folder, work, count):
    """The encoder's seconds, the decoder's for a token, and the tokens."""
    config = json.loads((model_folder / "config.json").read_text())
    features = np.random.default_rng(0).uniform(-1, 1, (1, config["num_mel_bins"], 3000)).astype(np.float32)
    (encode, decode), times = side(model_folder, work), []
    for _ in range(RUNS + 1):
        start = time.perf_counter()
        encoded, middle = encode(features), time.perf_counter()
        tokens = decode(encoded, [config["decoder_start_token_id"]], count)
        times.append((middle - start, (time.perf_counter() - middle) / count))
    return *np.min(times, 0), tokens


def alone(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--work", type=Path, default=Path("build/whisper"))
    options = parser.parse_args()
    print_devices("auto")
    work = options.work / options.model.name
    if not (work / "step.onnx").exists():
        work.mkdir(parents=True, exist_ok=True)
        alone(export, options.model, work)
    sides = {"tfl": in_tfl, "onnxruntime": in_onnxruntime}
    rounds = [
        {name: alone(measure, side, options.model, work, options.tokens) for name, side in sides.items()}
        for _ in range(ROUNDS)
    ]
    assert rounds[0]["tfl"][2] == rounds[0]["onnxruntime"][2], "the two chose different tokens"
    print("| Runtime | Encoder, ms | Decoding, tokens/s |\n|---|--:|--:|")
    for name in sides:
        encoding, decoding = np.min([results[name][:2] for results in rounds], 0)
        print(f"| {name} | {encoding * 1e3:.0f} | {1 / decoding:.0f} |")


if __name__ == "__main__":
    main()
