"""Times `tfl predict` on a published text encoder beside transformers and onnxruntime, as whole processes.

    python tests/benchmarks/published_encoders.py [MODEL] [--texts N] [--only NAME]... [--onnx FILE]

Each program gets one run on a single text first, so that its caches are warm. The peers take batches of 32, in the
file's order or sorted by length. Without `--onnx`, onnxruntime runs tfl's export of the model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from hardware import print_devices

from tfl.graphio.importers.published.hub import hub_folder

TFL = [sys.executable, "-P", "-m", "tfl.cli"]
READ = """
import sys
folder, onnx, file, is_sorted = sys.argv[1:]
texts = open(file, encoding="utf-8").read().splitlines()
if is_sorted:
    texts.sort(key=len)
"""
TRANSFORMERS = """
import json, transformers
is_classifier = "Classification" in json.load(open(folder + "/config.json"))["architectures"][0]
run = transformers.pipeline("text-classification" if is_classifier else "feature-extraction", folder)
options = {} if is_classifier else {"return_tensors": True}
for result in run((text for text in texts), batch_size=32, truncation=True, **options):
    print(result if is_classifier else result[0].mean(0)[0])
"""
ONNXRUNTIME = """
import os, numpy, onnxruntime, tokenizers
if os.path.exists(folder + "/tokenizer.json"):
    tokenizer = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json")
else:
    tokenizer = tokenizers.BertWordPieceTokenizer(folder + "/vocab.txt")
tokenizer.enable_padding()
tokenizer.enable_truncation(512)
session = onnxruntime.InferenceSession(onnx)
fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
for start in range(0, len(texts), 32):
    batch = tokenizer.encode_batch(texts[start : start + 32])
    feeds = {
        x.name: numpy.array([getattr(one, fields[x.name]) for one in batch], x.type[7:-1]) for x in session.get_inputs()
    }
    print(session.run(None, feeds)[0].ravel()[0])
"""


def texts(count):
    """Runs of words from the sample story. Their lengths are log-normal, with a median of 16 and at most 200."""
    words, random = (
        (Path(__file__).parents[2] / "samples/story.txt").read_text("utf-8").split(),
        np.random.default_rng(0),
    )
    lengths = np.clip(random.lognormal(np.log(16), 0.8, count), 2, 200).astype(int)
    return [" ".join(np.roll(words, -random.integers(len(words)))[:length]) for length in lengths]


def measured(command):
    """Seconds, and the peak of resident memory in MiB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log).pid, 0)
        log.seek(0)
        assert status == 0, log.read().decode()
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--only", action="append", help="Such as tfl, transformers or 'onnxruntime sorted'.")
    parser.add_argument("--onnx")
    options = parser.parse_args()
    print_devices()
    folder = str(hub_folder(options.model)) if options.model.startswith("hf:") else options.model
    with tempfile.TemporaryDirectory() as scratch:
        one, many, onnx = Path(scratch, "one.txt"), Path(scratch, "many.txt"), options.onnx or f"{scratch}/model.onnx"
        one.write_text(texts(1)[0], "utf-8")
        many.write_text("\n".join(texts(options.texts)), "utf-8")
        commands = {"tfl": lambda file: [*TFL, "predict", options.model, file]}
        for name, code in (("transformers", TRANSFORMERS), ("onnxruntime", ONNXRUNTIME)):
            for order in ("", " sorted"):
                start = [sys.executable, "-c", READ + code, folder, onnx]
                commands[name + order] = lambda file, start=start, order=order: [*start, file, order]
        for name in options.only or commands:
            if name.startswith("onnxruntime") and not os.path.exists(onnx):
                subprocess.run([*TFL, "convert", options.model, "-o", onnx], check=True)
            measured(commands[name](one))
            for label, file in (("1 text", one), (f"{options.texts:,} texts", many))[: 1 + (options.texts > 1)]:
                seconds, memory = measured(commands[name](file))
                print(f"{name:20} {label:12} {seconds:6.2f} s {memory:6.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
