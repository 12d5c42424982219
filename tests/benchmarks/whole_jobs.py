"""Compares the guides' samples with the same models in PyTorch, from raw files to a file of predictions.

    python tests/benchmarks/whole_jobs.py FOLDER [table forecast pictures epoch]

It needs torch, pandas, statsmodels and Debian's dataset-fashion-mnist.
Each side is timed as whole processes. tfl is timed twice: with an empty cache, and again with what that left.
"""

import csv
import gzip
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from hardware import print_devices
from huggingface_hub import hf_hub_download
from PIL import Image

FASHION = Path("/usr/share/datasets/fashion-mnist")
PEER = [sys.executable, str(Path(__file__).resolve().with_name("whole_job_peers.py"))]
SMALL_NETWORK = """
nodes:
  image: placeholder(float32, [batch, 32, 32, 3])
  label: placeholder(int32, [batch])
  first: max_pool(relu(conv(image / 255, 16, 3)), 2)
  logits: dense(flatten(max_pool(relu(conv(first, 32, 3)), 2)), 10)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
train: {loss: loss, optimizer: adam, batch_size: 64}
"""


def timed(*commands):
    """Seconds in all, and the largest peak of memory in MiB."""
    start, peak = time.perf_counter(), 0
    for command in commands:
        with open("log.txt", "ab") as log:
            process = subprocess.Popen(command.split() if isinstance(command, str) else command, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, f"{command} failed; see {Path('log.txt').resolve()}"
        peak = max(peak, usage.ru_maxrss / 1024)
    return time.perf_counter() - start, peak


def write_pictures(folder, prefix, count, side):
    if Path(folder).exists():
        return
    images = np.frombuffer(gzip.decompress((FASHION / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), "u1", offset=16)
    labels = gzip.decompress((FASHION / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for i, image in enumerate(images.reshape(-1, 28, 28)[:count]):
        Path(folder, f"c{labels[i]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((side, side)).convert("RGB").save(f"{folder}/c{labels[i]}/{i}.jpg", quality=90)


def write_tables(header, rows, training, test):
    rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
    for name, part in (("train.csv", rows[:training]), ("test.csv", rows[-test:])):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([header, *part])


def rows_of(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def accuracy(file):
    return np.mean([row["answer"] == (row.get("label") or Path(row["path"]).parent.name) for row in rows_of(file)])


def table():
    """Fair's survey of 6,366 people, with one cell in twenty blanked."""
    import statsmodels.datasets.fair as fair

    rows, random = [], np.random.default_rng(0)
    for row in rows_of(Path(fair.__file__).with_name("fair.csv")):
        cells = [row[name] for name in ("rate_marriage", "age", "yrs_married", "religious")]
        cells += [f"job {row[name]}" for name in ("occupation", "occupation_husb")]
        rows.append([*(cell * (random.random() > 0.05) for cell in cells), "yes" if float(row["affairs"]) else "no"])
    write_tables([*"abcdef", "label"], rows, 4000, 2366)
    graph = Path("table.yaml").read_text().replace("penguins.csv", "train.csv").replace("[species]", "[label]")
    graph = graph.replace("bill_length_mm, bill_depth_mm, flipper_length_mm, body_mass_g", "a, b, c, d")
    Path("table.yaml").write_text(graph.replace("island, sex", "e, f"))
    return "", "test.csv --keep label", accuracy


def forecast():
    def error(file):
        highs = np.float64([row["temp_max"] for row in rows_of("test.csv")])
        found = np.float64([[row[f"forecast_{i}"] for i in range(3)] for row in rows_of(file)])
        return np.abs(found[:-3] - np.lib.stride_tricks.sliding_window_view(highs[14:], 3)).mean()

    header, *lines = Path("weather.csv").read_text().splitlines(keepends=True)
    Path("train.csv").write_text(header + "".join(lines[:-365]))
    Path("test.csv").write_text(header + "".join(lines[-365:]))
    return "--data past=train.csv --data day=train.csv --data future=train.csv", "test.csv", error


def pictures():
    write_pictures("train", "train", 1500, 28)
    write_pictures("test", "t10k", 2000, 28)
    hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_dir="resnet18")
    return "--data image=train --data label=train --epochs 3 --restore resnet18 --restore-skip head", "test", accuracy


def compare(job, sides):
    if not Path(f"{job}.yaml").exists():
        timed(f"tfl new {job} .")
    training, source, score = {"table": table, "forecast": forecast, "pictures": pictures}[job]()
    predict = f"tfl predict {job}.yaml {source} --restore runs/{job} -o answers.csv"
    for side in sides:
        shutil.rmtree("runs", ignore_errors=True)
        shutil.rmtree("cache", ignore_errors=True) if side == "cold" else None
        seconds, _ = timed([*PEER, job]) if side == "torch" else timed(f"tfl train {job}.yaml {training}", predict)
        print(f"{job:10} {side:6} {seconds:6.1f} s  score {score('answers.csv'):.4f}", flush=True)


def epoch(sides):
    Path("g.yaml").write_text(SMALL_NETWORK)
    for count in (5000, 50000):
        write_pictures(folder := f"jpeg{count}", "train", count, 64)
    for folder in ("jpeg50000", "jpeg5000") if "cold" in sides else ():
        shutil.rmtree("runs", ignore_errors=True)
        shutil.rmtree("cache", ignore_errors=True)
        flags = ["--data", f"image={folder}", "--data", f"label={{folder: {folder}, labels: true}}"]
        print("epoch tfl, {}: {:.1f} s, {:.0f} MiB".format(folder, *timed(["tfl", "train", "g.yaml", *flags])))
    for workers in ("0", "2") if "torch" in sides else ():
        print("epoch torch, {} workers: {:.1f} s, {:.0f} MiB".format(workers, *timed([*PEER, "epoch", workers])))


if __name__ == "__main__":
    root, sides = Path(sys.argv[1]).resolve(), os.environ.get("SIDES", "cold warm torch").split()
    print_devices()
    for name in sys.argv[2:] or ["table", "forecast", "pictures", "epoch"]:
        (root / name).mkdir(parents=True, exist_ok=True)
        os.chdir(root / name)
        os.environ["TFL_CACHE_DIR"] = str(root / name / "cache")
        epoch(sides) if name == "epoch" else compare(name, sides)
