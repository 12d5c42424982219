"""Times tfl beside llama.cpp on the same Q4_K_M files, and how soon a model of a billion parameters gives a token.

    pip install llama-cpp-python
    PYTHONPATH=tests python tests/benchmarks/gguf_models.py [--models smollm2,1b] [--jobs speed,start] [--folder KEPT]

`smollm2` is SmolLM2-135M-Instruct as llama.cpp quantizes it. Its widths are no multiples of 256, so most of it is Q5_0.
`1b` has the shape of Llama 3.2 1B, with as many tokens, and random weights in Q4_K and Q6_K. Its start is also timed as
a folder of bfloat16. Speeds are measured as in language_model.py. A start is a whole process, with the files in the
system's cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from hardware import print_devices
from language_model import LlamaCpp, Tfl, gather_files, peak_mib, speeds, started

from support.gguf_files import byte_pair_keys, random_blocks, write_gguf
from tfl.engine.graph.build import build_graph
from tfl.engine.graph.nodes import Ref
from tfl.engine.runtime.feeds import declared_shape
from tfl.graphio.data.outputs.results import write_safetensors
from tfl.graphio.data.tensors.floats import bfloat16
from tfl.graphio.data.tensors.readers import read_archive
from tfl.graphio.models import read_document

ONE_BILLION = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
ONE_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "vocab_size": 128256}
ONE_BILLION |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": True}
ONE_BILLION["rope_scaling"] = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ONE_BILLION["rope_scaling"]["original_max_position_embeddings"] = 8192


def read_json(path):
    return json.loads(path.read_text())


def tokenizer_keys(folder):
    template = read_json(folder / "tokenizer_config.json")["chat_template"]
    return byte_pair_keys(read_json(folder / "tokenizer.json"), "smollm", "<|im_start|>", "<|im_end|>", template)


def write_smollm2(folder):
    import llama_cpp as lib

    weights, config = read_archive(folder / "model.safetensors"), read_json(folder / "config.json")
    config["rope_theta"] = float(config["rope_theta"])
    write_gguf(folder / "F32.gguf", config, {key: weights.get(key) for key in weights.entries}, tokenizer_keys(folder))
    lib._logger.set_verbose(False)
    settings = lib.llama_model_quantize_default_params()
    settings.ftype = lib.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert lib.llama_model_quantize(bytes(folder / "F32.gguf"), bytes(folder / "Q4_K_M.gguf"), settings) == 0
    (folder / "F32.gguf").unlink()


def grow_tokenizer(path, size):
    """New tokens join two old ones. As in Llama 3, every way to cut a token in two is a merge."""
    definition, rng = read_json(path), np.random.default_rng(0)
    ids = definition["model"]["vocab"]
    words = [token for token in ids if token.isalpha() and len(token) < 6]
    while len(ids) < size:
        ids.setdefault("".join(words[i] for i in rng.integers(len(words), size=2)), len(ids))
    cuts = ((token[:at], token[at:]) for token in ids for at in range(1, len(token)))
    definition["model"]["merges"] = [f"{left} {right}" for left, right in cuts if left in ids and right in ids]
    path.write_text(json.dumps(definition))


def q4_k_m_type(name, layers):
    """llama.cpp gives more bits to the output's table, and to two matrices in about half of the layers."""
    if "layers" not in name:
        return "Q6_K"
    layer, eighth = int(name.split(".")[2]), layers // 8
    gets_more = layer < eighth or layer >= layers - eighth or (layer - eighth) % 3 == 2
    return "Q6_K" if gets_more and name.split(".")[-2] in ("v_proj", "down_proj") else "Q4_K"


def write_1b(folder):
    grow_tokenizer(folder / "tokenizer.json", ONE_BILLION["vocab_size"])
    (folder / "config.json").write_text(json.dumps(ONE_BILLION))
    rng, weights, tensors = np.random.default_rng(0), {}, {}
    for name, node in build_graph(read_document(folder)).variables.items():
        if len(shape := declared_shape(Ref(node))) == 1:
            tensors[name] = values = np.ones(shape, np.float32)
        else:
            rows, values = random_blocks(rng, kind := q4_k_m_type(name, ONE_BILLION["num_hidden_layers"]), shape, 0.02)
            tensors[name] = kind, rows
        weights[name] = values.astype(bfloat16())
    (folder / "model.safetensors").unlink()
    write_safetensors(folder / "model.safetensors", weights, {"format": "pt"})
    write_gguf(folder / "Q4_K_M.gguf", ONE_BILLION, tensors, tokenizer_keys(folder))


class TflOnFile(Tfl):
    def __init__(self, folder, precision):
        from tfl.devices.loading import Runtime
        from tfl.engine.inference.decoding.language_model import LanguageModel
        from tfl.engine.model.model import ModelFiles, ModelOptions

        runtime = Runtime(precision=precision)
        model = runtime.open(ModelFiles(str(folder / "Q4_K_M.gguf"), ModelOptions()))
        self.session = runtime.start(model)
        self.model, self.answers = LanguageModel(model, self.session), []
        self.model._config.values["min_new_tokens"] = 99  # So that every answer is as long.


def compare_speeds(folder, rounds, prompt):
    for precision in ("float32", "int8"):
        with started(TflOnFile, folder, precision) as ask:  # Fills the cache.
            ask(speeds, 1, 16, 0)
        with started(TflOnFile, folder, precision) as ours, started(LlamaCpp, folder, "Q4_K_M") as theirs:
            best = np.max([[ask(speeds, 1, prompt, turn) for ask in (ours, theirs)] for turn in range(rounds)], axis=0)
            rows = {"prompt, tokens/s": best[:, 0], "decoding, tokens/s": best[:, 1]}
            rows["peak memory, MiB"] = [ask(peak_mib) for ask in (ours, theirs)]
        for measure, (a, b) in rows.items():
            print(f"| {folder.name}, in {precision} | {measure} | {a:.4g} | {b:.4g} | {a / b:.2f} |", flush=True)


def time_starts(folder):
    for label, model in (("bfloat16", folder), ("Q4_K_M", folder / "Q4_K_M.gguf")):
        with tempfile.TemporaryDirectory() as cache:
            command, seconds = [sys.executable, "-m", "tfl.cli", "predict", model, "{text: hi}", "--max-tokens=1"], []
            for _ in range(4):
                start = time.perf_counter()
                subprocess.run(command, env=os.environ | {"TFL_CACHE_DIR": cache}, check=True, capture_output=True)
                seconds.append(time.perf_counter() - start)
        print(f"| {folder.name}, {label} | first token, cold and warm, s | {seconds[0]:.2f}, {min(seconds):.2f} | | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default="smollm2,1b")
    parser.add_argument("--jobs", default="speed,start")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=256, help="its tokens")
    parser.add_argument("--folder", type=Path, help="where to keep the models, which take 4 GB")
    arguments = parser.parse_args()
    print_devices("auto")
    print("| Model | Measure | tfl | llama.cpp | Ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.models.split(","):
            if not ((folder := (arguments.folder or Path(temporary)) / name) / "Q4_K_M.gguf").exists():
                gather_files(folder)
                (folder / "generation_config.json").unlink()
                {"smollm2": write_smollm2, "1b": write_1b}[name](folder)
            if "speed" in arguments.jobs:
                compare_speeds(folder, arguments.rounds, arguments.prompt)
            if "start" in arguments.jobs:
                time_starts(folder)


if __name__ == "__main__":
    main()
