"""The Python interface generates, trains and measures as the commands do, and keeps its states apart."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tfl import api

COUNTER = """
nodes:
  x: placeholder(float32, [], default=1)
  lasting: variable(0.0)
  passing: variable(0.0, collections=[local_variables])
  rows: variable(zeros([20000, 1]))
  total: assign_add(lasting, x)
  turn: assign_add(passing, x)
  patched: reduce_sum(assign(rows, tensor_scatter_nd_add(rows, [[3]], reshape(x, [1, 1])))[3])
outputs: [total, turn, patched]
"""
CARRYING = ["--decode", "next", "--carry", "tokens=next", "--until", "finished"]


@pytest.fixture
def llama(tfl, monkeypatch):
    """A session of a tiny model, whose weights are large enough for each token to depend on all before it."""
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    tfl("new", "llama", ".")
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 24, "vocab_size": 26, "eos_token_id": 99}
    Path("config.json").write_text(json.dumps(json.loads(Path("config.json").read_text()) | sizes))
    os.mkdir("hub")
    variables = api.load("llama.yaml", device="numpy").variables()
    weights = {name: x * 20 if x.ndim == 2 else x for name, x in variables.items() if name.endswith("weight")}
    save_file(weights, "hub/model.safetensors")
    tokenizer = Tokenizer(models.BPE({chr(ord("a") + i): i for i in range(26)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.Fuse()
    tokenizer.save("hub/tokenizer.json")
    return api.load("llama.yaml", restore="hub", device="numpy")


def test_generate_gives_the_text_of_the_command(llama, tfl):
    text = tfl("run", "llama.yaml", "--restore", "hub", "--text", "tokens=once", *CARRYING).out.removesuffix("\n")
    assert len(text) == 21 and len(set(text)) > 3
    llama.run({"tokens": [1, 2, 3]})
    os.chdir("hub")
    assert llama.generate("once") == text and llama.generate("once", max_tokens=0) == ""
    assert list(llama.generate("once", max_tokens=5, stream=True)) == list(text[:5])
    assert llama.variables()["position"] == 3


def test_conversations_do_not_share_a_cache(llama):
    prompts = ["once", "upon", "a", "time"]
    alone = [llama.generate(prompt, max_tokens=8) for prompt in prompts]
    streams = [llama.generate(prompt, max_tokens=8, stream=True) for prompt in prompts]
    assert list(map("".join, zip(*zip(*streams, strict=True), strict=True))) == alone and len(set(alone)) == 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: llama.generate(prompt, max_tokens=8), prompts)) == alone


def test_generation_ends_at_any_id_of_the_generation_settings(llama):
    text = llama.generate("once")
    Path("generation_config.json").write_text(json.dumps({"eos_token_id": [99, ord(text[4]) - ord("a")]}))
    assert api.load("llama.yaml", restore="hub", device="numpy").generate("once") == text[: text.index(text[4]) + 1]


def test_what_generate_refuses(llama):
    with pytest.raises(api.TflError, match="would have random values"):
        api.load("llama.yaml", device="numpy").generate("once", tokenizer="hub/tokenizer.json")
    for prompt, message in [(None, "must be text"), ([], "must be text"), ("", "no tokens"), ("a" * 25, "is full")]:
        with pytest.raises(api.TflError, match=message):
            llama.generate(prompt)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_forks_go_their_own_ways_and_a_reset_clears_only_local_variables(folder, device):
    Path("g.yaml").write_text(COUNTER)
    first = api.load("g.yaml", device=device)
    first.run()
    second = first.fork()
    assert second.run({"x": 10}) == {"total": 11, "turn": 11, "patched": 11}
    first.reset()
    assert first.run() == {"total": 2, "turn": 1, "patched": 2}
    assert second.run() == {"total": 12, "turn": 12, "patched": 12}


def test_a_session_of_the_command_line_resets_alone_or_before_a_step(tfl):
    requests = [{}, {"reset": "yes"}, {}, {"id": 7, "reset": True}, {}, {"reset": True, "feed": {}}]
    lines = tfl("run", "g.yaml", "--session", graph=COUNTER, stdin="\n".join(map(json.dumps, requests))).lines
    assert "error" in lines.pop(1) and lines.pop(2) == {"id": 7, "reset": True}
    assert [(line["total"], line["turn"]) for line in lines] == [(1, 1), (2, 2), (3, 1), (4, 1)]


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_threads_get_their_own_answers_and_lose_no_write(folder, device):
    nodes = "x: placeholder(float32, [n, 64])\n  y: (x @ eye(64)) + 1\n  count: assign_add(variable(0), 1)"
    Path("g.yaml").write_text(f"nodes:\n  {nodes}")
    session, inputs = api.load("g.yaml", device=device), [np.full((2 + i % 7, 64), i) for i in range(400)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: session.run({"x": x}, ["y", "count"]), inputs))
    assert all(np.array_equal(result["y"], x + 1) for result, x in zip(results, inputs, strict=True))
    assert sorted(result["count"] for result in results) == list(range(1, 401))


@pytest.fixture
def table(tfl):
    tfl("new", "table", ".")
    return {"path": "table.yaml", "device": "numpy"}


def test_train_and_evaluate_give_what_the_commands_give(tfl, table):
    steps = []
    ours = api.train(**table, out="ours", steps=3, on_step=steps.append)
    theirs = tfl("train", "table.yaml", "--out", "theirs", "--steps", 3, "--device", "numpy", "--json").json
    assert ours.keys() == theirs.keys() and all(ours[key] == theirs[key] for key in ("loss", "metrics", "validation"))
    assert Path(ours["model"]).read_bytes() == Path(theirs["model"]).read_bytes()
    assert [step["step"] for step in steps] == [1, 2, 3]
    session = api.load("ours", device="numpy")
    assert session.evaluate() == tfl("eval", "theirs", "--device", "numpy", "--json").json
    assert session.evaluate()["loss"] == pytest.approx(ours["validation"]["loss"])
    whole = tfl("eval", "theirs", "penguins.csv", "--device", "numpy", "--json").json
    frame = pandas.read_csv("penguins.csv")
    assert all(session.evaluate(data) == whole for data in ("penguins.csv", frame, frame.to_dict("records")))
    with pytest.raises(api.TflError, match="already holds a run"):
        api.train(**table, out="ours")


def test_a_data_frame_trains_as_its_file_does(table):
    api.train(**table, out="file", steps=2)
    frame = pandas.read_csv("penguins.csv")
    os.remove("penguins.csv")
    api.train(**table, out="frame", steps=2, data=dict.fromkeys(["numbers", "categories", "label"], frame))
    first, second = (api.load(run, device="numpy").predict("new_penguins.csv") for run in ("file", "frame"))
    assert first == second


def test_a_signal_saves_and_then_reaches_the_program_s_handler(table):
    caught = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: caught.append(os.listdir("runs/table/checkpoints")))
    try:
        with pytest.raises(api.TflError, match="stopped training after step 1"):
            api.train(**table, on_step=lambda progress: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert caught == [["step-00000001.safetensors"]]


def test_the_steps_before_a_callback_fails_are_kept(table):
    with pytest.raises(ZeroDivisionError):
        api.train(**table, on_step=lambda progress: 1 / (2 - progress["step"]))
    assert os.listdir("runs/table/checkpoints") == ["step-00000002.safetensors"]


@pytest.mark.filterwarnings("ignore:using the seed")
def test_numbers_of_any_type_give_a_run_that_can_be_read(table):
    numbers = {"steps": np.int64(1), "seed": np.int32(3), "batch_size": np.uint8(200), "learning_rate": 1}
    api.train(**table, **numbers)
    records = pandas.read_csv("new_penguins.csv").to_dict("records")
    assert len(api.load("runs/table", devices="numpy").predict(iter(records))) == len(records)
    for wrong in ({"seed": 2**63}, {"steps": 1.5}, {"keep": 0}, {"data": pandas.DataFrame(records)}):
        with pytest.raises(api.TflError, match="must"):
            api.train(**table, out="other", **wrong)


def test_one_root_allows_only_that_folder(folder, tmp_path_factory):
    allowed, other = tmp_path_factory.mktemp("allowed"), tmp_path_factory.mktemp("other")
    np.save(other / "a.npy", 1)
    Path("g.json").write_text(json.dumps({"nodes": {"a": {"op": "load", "file": str(other / "a.npy")}}}))
    with pytest.raises(api.TflError, match="lies outside"):
        api.load("g.json", roots=str(allowed))
    assert api.load("g.json", roots=other).run() == {"a": 1}
