"""The peak resident memory of whole training jobs, saving included.

python tests/benchmarks/memory.py [NAME ...]

`distilbert` needs PyTorch and transformers, and downloads distilbert/distilbert-base-uncased.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from cases import HERE
from hardware import print_devices
from overheads import TFL, timed

ADAM = """
blocks:
  layer(x): {return: "tanh(dense(x, %d, bias=false))"}
nodes:
  x: placeholder(float32, [batch, %d])
  loss: reduce_mean(square(repeat(layer, %d, x) - x))
train: {loss: loss, optimizer: adam, batch_size: 32, data: {x: x.npy}%s}
"""
WITH_BEST = ", validation: 0.2, early_stopping: {monitor: loss, patience: 9}"
LANGUAGE = """
nodes:
  ids: placeholder(int32, [batch, 256])
  label: placeholder(int32, [batch, 256])
  counts: placeholder(float32, [batch, 256])
  logits: dense(tanh(embedding(ids, 256, 256)), 50000)
  loss: reduce_sum(counts * sparse_softmax_cross_entropy_with_logits(label, logits)) / reduce_sum(counts)
train:
  loss: loss
  optimizer: adam
  batch_size: 16
  data: {ids: "data.npz:ids", label: "data.npz:label", counts: "data.npz:counts"}
"""


def adam():
    for width, layers in ((4096, 4), (8192, 1)):
        np.save("x.npy", np.random.default_rng(0).standard_normal((100, width), np.float32))
        for job, extra, flags in (
            ("plain", "", ["--epochs", 2]),
            ("with validation and the best weights", WITH_BEST, ["--epochs", 2]),
            ("the same, resumed", WITH_BEST, ["--epochs", 4, "--resume"]),
        ):
            Path("adam.yaml").write_text(ADAM % (width, width, layers, extra))
            seconds, peak, _ = timed(*TFL, "train", "adam.yaml", "--out", f"{width}-{bool(extra)}", "--keep", 1, *flags)
            print(f"256 MiB in {layers} layers, {job}: {peak:.0f} MiB, {peak / 256:.2f} times, {seconds:.1f} s")


def distilbert():
    from huggingface_hub import snapshot_download

    folder = snapshot_download("distilbert/distilbert-base-uncased", allow_patterns=["*.json", "model.safetensors"])
    ids = np.random.default_rng(0).integers(1000, 30000, (56, 128))
    np.savez("data.npz", ids=ids, mask=np.ones_like(ids), label=ids[:, 0] % 2)
    graph = Path("distilbert.yaml")
    graph.write_text((HERE / "graphs" / graph).read_text())
    ours = timed(*TFL, "train", graph, "--restore", folder, "--restore-skip", "head", "--epochs", 1)[1]
    theirs = timed(sys.executable, __file__, "--torch", folder)[1]
    print(f"DistilBERT, batches of 16 x 128: tfl {ours:.0f} MiB, PyTorch {theirs:.0f} MiB")


def _distilbert_in_torch(folder):
    import torch
    from transformers import DistilBertModel

    model, head = DistilBertModel.from_pretrained(folder, attention_dropout=0).train(), torch.nn.Linear(768, 2)
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], 2e-5)
    data = np.load("data.npz")
    for ids, mask, label in zip(*(torch.tensor(data[key]).split(16) for key in ("ids", "mask", "label")), strict=True):
        torch.nn.functional.cross_entropy(head(model(ids, mask).last_hidden_state[:, 0]), label).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")


def vocabulary():
    """The logits of one batch would take 781 MiB."""
    Path("language.yaml").write_text(LANGUAGE)
    ids = np.random.default_rng(0).integers(0, 50000, (64, 256))
    for share in (1, 0.2):
        np.savez("data.npz", ids=ids % 256, label=ids, counts=(ids < share * 50000).astype(np.float32))
        _, peak, output = timed(*TFL, "train", "language.yaml", "--out", f"language-{share}", "--epochs", 1, "--json")
        seconds = 16 / json.loads(output)["examples_per_s"]
        print(f"4,096 tokens of 50,000 classes, {share:.0%} in the loss: {peak:.0f} MiB, {seconds:.2f} s a step")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--torch"]:
        sys.exit(_distilbert_in_torch(sys.argv[2]))
    print_devices()
    for measure in (adam, distilbert, vocabulary):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                measure()
                os.chdir(HERE)
