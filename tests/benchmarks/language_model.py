"""Times tfl's generator beside llama.cpp on SmolLM2-135M-Instruct, and measures what each format loses.

    pip install llama-cpp-python
    python tests/benchmarks/language_model.py [--formats float32,int8,int4] [--perplexity TEXT_FILE] [--long]

Build llama-cpp-python for the machine: a ready-made build can be half as fast. Each side runs in a process of its own,
and they take turns. A speed is the best of the rounds, in which llama.cpp runs with and without its flash attention.
Decoding is 64 greedy tokens after a prompt. `float32` keeps tfl's weights in the file's bfloat16, which loses nothing.
With the other formats, tfl has `--precision int8`, since llama.cpp rounds its activations to bytes too.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from hardware import print_devices

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, GENERATED = 512, 64
JOBS = {"one": (1, 256), "eight at once": (8, 128), "at position 4,000": (1, 4000)}  # Prompts, and their length.
THEIR_FORMATS = {"float32": "ALL_F32", "int8": "MOSTLY_Q8_0", "int4": "MOSTLY_Q4_0"}


def gather_files(folder):
    from huggingface_hub import hf_hub_download

    folder.mkdir(exist_ok=True)
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        if not (folder / name).exists():
            shutil.copy(hf_hub_download(MODEL, name), folder / name)
    (folder / "generation_config.json").write_text('{"min_new_tokens": 99}')  # So that every answer is as long.


def write_gguf(folder):
    """The same weights for llama.cpp, which pairs neighbours for its rotary positions, and needs no vocabulary."""
    import gguf

    from tfl.graphio.data.tensors.readers import read_archive

    config, weights = json.loads((folder / "config.json").read_text()), read_archive(folder / "model.safetensors")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(folder / "float32.gguf", "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name in weights.entries:
        array = weights.get(name)
        if count := heads.get(name.split(".")[-2]):
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def quantize_gguf(folder, name):
    import llama_cpp as lib

    lib._logger.set_verbose(False)
    settings = lib.llama_model_quantize_default_params()
    settings.ftype = getattr(lib, f"LLAMA_FTYPE_{THEIR_FORMATS[name]}")
    assert lib.llama_model_quantize(bytes(folder / "float32.gguf"), bytes(folder / f"{name}.gguf"), settings) == 0


class Tfl:
    def __init__(self, folder, name):
        from tfl.devices.loading import Runtime
        from tfl.engine.inference.decoding.language_model import LanguageModel
        from tfl.engine.model.model import ModelFiles, ModelOptions

        runtime = Runtime(**({} if name == "float32" else {"quantize": name, "precision": "int8"}))
        model = runtime.open(ModelFiles(str(folder), ModelOptions()))
        self.session = runtime.start(model)
        self.model, self.answers = LanguageModel(model, self.session), []

    def prepare(self, count, length, turn):
        for answer in self.answers:
            assert answer.answer_length == GENERATED + 1, answer.error
            answer.cancel()

    def begin(self, prompts):
        """Reads the prompts. Gives a function that adds a token to each."""
        from tfl.engine.inference.decoding.language_model import Options

        options = Options(max_tokens=2 * GENERATED)
        self.answers = [self.model.complete(prompt, options) for prompt in prompts.tolist()]
        while not all(answer.answer_length for answer in self.answers):
            self.model.generator.step()
        return self.model.generator.step

    def logits(self, tokens):
        return self.session.run(["logits"], {"input_ids": tokens[None]})["logits"][0]


class LlamaCpp:
    def __init__(self, folder, name):
        import llama_cpp as lib

        self.lib = lib
        lib._logger.set_verbose(False)
        lib.llama_backend_init()
        self.model = lib.llama_model_load_from_file(bytes(folder / f"{name}.gguf"), lib.llama_model_default_params())
        self.vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
        self.batch, self.context = lib.llama_batch_init(4096, 0, 1), None

    def prepare(self, count, length, turn):
        lib, settings = self.lib, self.lib.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_seq_max = count * (length + 256), 4096, count
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        settings.flash_attn_type = turn % 2
        if self.context:
            lib.llama_free(self.context)
        self.context, self.position = lib.llama_init_from_model(self.model, settings), 0

    def begin(self, prompts):
        def step():
            self.last = self.run(self.last, 1).argmax(-1)[:, None]

        self.last = prompts
        step()
        return step

    def run(self, tokens, wanted):
        """The logits after each row's last `wanted` tokens."""
        batch, (rows, length) = self.batch, tokens.shape
        batch.n_tokens = tokens.size
        for i, token in enumerate(tokens.ravel().tolist()):
            batch.token[i], batch.pos[i] = token, self.position + i % length
            batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, i // length, i % length >= length - wanted
        assert self.lib.llama_decode(self.context, batch) == 0
        self.position += length
        return np.ctypeslib.as_array(self.lib.llama_get_logits(self.context), (rows * wanted, self.vocabulary))

    def logits(self, tokens):
        self.prepare(1, len(tokens), 0)
        return self.run(tokens[None], len(tokens))


def speeds(model, count, length, turn):
    """Tokens a second, for the prompts and for those after them. Each turn has other prompts, so none is cached."""
    prompts = np.random.default_rng([count, length, turn]).integers(100, 20000, (count, length), np.int32)
    model.prepare(count, length, turn)
    start = time.perf_counter()
    step = model.begin(prompts)
    middle = time.perf_counter()
    for _ in range(GENERATED):
        step()
    return prompts.size / (middle - start), count * GENERATED / (time.perf_counter() - middle)


def perplexity(model, tokens):
    losses = []
    for piece in tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW):
        logits = model.logits(piece)[:-1]
        logits = logits - logits.max(-1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(WINDOW - 1), piece[1:]])
    return float(np.exp(np.mean(losses)))


def peak_mib(model):
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def serve(side, folder, name, pipe):
    model = side(folder, name)
    with contextlib.suppress(EOFError):
        while True:
            function, *arguments = pipe.recv()
            pipe.send(function(model, *arguments))


@contextlib.contextmanager
def started(side, folder, name):
    pipe, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(side, folder, name, theirs))
    process.start()
    theirs.close()

    def ask(*request):
        time.sleep(0.05)  # Thread pools spin for a while after their last job.
        pipe.send(request)
        return pipe.recv()

    yield ask
    pipe.close()
    process.join()


def compare(folder, name, rounds, text_tokens, jobs):
    with started(Tfl, folder, name) as ask:  # Fills the cache.
        ask(speeds, 8, 16, 0)
        ask(speeds, 1, 16, 0)
    with started(Tfl, folder, name) as ours, started(LlamaCpp, folder, name) as theirs:
        rows = {}
        for job in jobs:
            turns = range(2 if JOBS[job][1] > WINDOW else rounds)
            best = np.max([[ask(speeds, *JOBS[job], turn) for ask in (ours, theirs)] for turn in turns], axis=0)
            rows |= {f"{job}: prompt, tokens/s": best[:, 0], f"{job}: decoding, tokens/s": best[:, 1]}
            rows.setdefault("peak memory for one, MiB", [ask(peak_mib) for ask in (ours, theirs)])
        if text_tokens is not None:
            rows["perplexity"] = [ask(perplexity, text_tokens) for ask in (ours, theirs)]
    for measure, (a, b) in rows.items():
        print(f"| {name} | {measure} | {a:.4g} | {b:.4g} | {a / b:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", default=",".join(THEIR_FORMATS))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--long", action="store_true", help="also after a prompt of 4,000 tokens")
    parser.add_argument("--perplexity", type=Path, help="a text, of which the first 4,096 tokens are used")
    parser.add_argument("--folder", type=Path, help="where to keep the converted models")
    arguments = parser.parse_args()
    print_devices("auto")
    with tempfile.TemporaryDirectory() as temporary:
        gather_files(folder := arguments.folder or Path(temporary))
        if not (folder / "float32.gguf").exists():
            write_gguf(folder)
        tokens = None
        if arguments.perplexity:
            from tokenizers import Tokenizer

            ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(arguments.perplexity.read_text()).ids
            tokens = np.array(ids[:4096], np.int32)
        print("| Weights | Measure | tfl | llama.cpp | Ratio |\n|---|---|--:|--:|--:|")
        for name in arguments.formats.split(","):
            if not (folder / f"{name}.gguf").exists():
                quantize_gguf(folder, name)
            compare(folder, name, arguments.rounds, tokens, list(JOBS)[: 2 + arguments.long])


if __name__ == "__main__":
    main()
