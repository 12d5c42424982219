"""Fine-tunes DistilBERT with `tfl train` and in transformers, as whole processes, and measures both on other texts.

    python tests/benchmarks/fine_tuning.py REVIEWS [--examples N] [--epochs N] [--seeds N]

It needs torch and transformers. REVIEWS is movieReviewSnippets_GroundTruth.txt, from the additional resources in
vaderSentiment's source distribution. Both sides train on the same number of texts, in batches of 16 that are padded to
their longest, with Adam at 5e-5 on the same schedule. transformers has a plain loop with the fused optimizer, which is
quicker than its Trainer. tfl's cache is warm from the second seed on.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hardware import print_devices

MODEL, BATCH, TESTED = "distilbert/distilbert-base-uncased", 16, 1500


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))[1:]


def in_transformers(epochs, seed):
    import torch
    import transformers

    torch.manual_seed(seed), random.seed(seed)
    rows, names = rows_of("train.csv"), ["bad", "good"]
    rows = random.sample(rows, len(rows) * 9 // 10)  # tfl holds a tenth out.
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, id2label=dict(enumerate(names)))
    optimizer, steps = torch.optim.Adam(model.train().parameters(), 5e-5, fused=True), -(-len(rows) // BATCH) * epochs
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    start = time.perf_counter()
    for _ in range(epochs):
        random.shuffle(rows)
        for first in range(0, len(rows), BATCH):
            texts, labels = zip(*rows[first : first + BATCH], strict=True)
            batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
            model(**batch, labels=torch.tensor([names.index(label) for label in labels])).loss.backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()
    print(json.dumps({"examples_per_s": epochs * len(rows) / (time.perf_counter() - start)}))
    model.save_pretrained("tuned"), tokenizer.save_pretrained("tuned")


def measure(name, command):
    subprocess.run(["rm", "-rf", "tuned"], check=True)
    start, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    rate, usage = json.load(process.stdout)["examples_per_s"], os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    subprocess.run(
        ["tfl", "predict", "tuned", "test.csv", "--keep", "truth", "-o", "answers.csv"], check=True, capture_output=True
    )
    with open("answers.csv", newline="") as file:
        right = sum(row["label"] == row["truth"] for row in csv.DictReader(file))
    print(f"| {name} | {seconds:.0f} | {rate:.1f} | {usage.ru_maxrss / 1024:,.0f} | {right / TESTED:.1%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reviews", type=Path)
    parser.add_argument("--examples", type=int, default=800)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    print_devices()
    rated = [line.split("\t", 2)[1:] for line in arguments.reviews.read_text(errors="replace").splitlines()]
    rows = [[text, "good" if float(rating) > 0 else "bad"] for rating, text in rated if abs(float(rating)) > 0.5]
    random.Random(0).shuffle(rows)
    script = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, part in (("train.csv", rows[: arguments.examples]), ("test.csv", rows[-TESTED:])):
            with open(name, "w", newline="") as file:
                csv.writer(file).writerows([["text", "truth"], *part])
        print("| Side | Whole, s | Examples/s | Peak, MiB | Accuracy |\n|---|--:|--:|--:|--:|")
        for seed in range(arguments.seeds):
            flags = f"--target truth --out tuned --epochs {arguments.epochs} --seed {seed} --json"
            measure("tfl", ["tfl", "train", f"hf:{MODEL}", "train.csv", *flags.split()])
            measure("transformers", [sys.executable, script, "peer", str(arguments.epochs), str(seed)])


if __name__ == "__main__":
    in_transformers(*map(int, sys.argv[2:])) if sys.argv[1:2] == ["peer"] else main()
