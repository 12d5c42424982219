"""A GGUF file gives what a folder of the weights that the gguf package decodes from it gives."""

import os
import struct
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from support import assert_close
from support.gguf_files import CONFIGS, write_twins
from support.tiny_models import write_files
from tfl import api
from tfl.engine.runtime.state.narrow_weights import Narrow

IDS = np.random.default_rng(0).integers(0, 260, (1, 21), np.int32)


def logits(model, **options):
    return api.load(model, **{"device": "numpy"} | options).run({"input_ids": IDS})["logits"]


@pytest.mark.parametrize("family", [pytest.param(x, marks=[pytest.mark.slow] * (x == "mistral")) for x in CONFIGS])
def test_each_family_gives_the_logits_of_its_weights(folder, family):
    write_twins("m", family)
    session = api.load("m.gguf", device="numpy")
    assert_close(session.run({"input_ids": IDS})["logits"], logits("m"))
    assert all(isinstance(x, Narrow) for x in session._session.state.variables.values() if len(x.shape) == 2)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("family", CONFIGS)
def test_compiled_steps_give_the_same_answers(folder, family, device):
    write_twins("m", family)
    np.testing.assert_allclose(logits("m.gguf", device=device), logits("m"), atol=2e-4)
    answers = [
        api.load(*model, device=on).generate("the user", max_tokens=12)
        for *model, on in (("m.gguf", device), ("m", "numpy"))
    ]
    assert answers[0] == answers[1]


def test_commands_take_it_with_its_template(tfl):
    write_twins("m", "llama 3")
    for command in (["predict", "{text: the user <|end|>}"], ["chat"]):
        ours, theirs = (
            tfl(command[0], model, *command[1:], "--max-tokens", 6, "--device", "numpy", stdin="hi\n")
            for model in ("m.gguf", "m")
        )
        assert ours.code == 0 and ours.out == theirs.out
    assert tfl("validate", "m.gguf").code == tfl("show", "m.gguf").code == 0
    Path("elsewhere").mkdir()
    for output in ("beside.yaml", "elsewhere/copy.yaml"):
        assert tfl("convert", "m.gguf", "-o", output).code == 0
        assert_close(logits(output), logits("m"))
    assert_close(logits("m", restore="m.gguf"), logits("m"))
    assert tfl("run", "m.gguf", "--feed", "input_ids=[[1]]", "--save", "m.gguf").code != 0
    os.rename("m.gguf", "sha256-0123")
    assert_close(logits("sha256-0123"), logits("m"))


def test_a_file_that_changes_gives_its_new_weights_and_settings(folder):
    results = []
    for seed, theta in ((0, 500.0), (1, 500.0), (1, 20.0)):
        write_twins("m", "qwen3", keys={"qwen3.rope.freq_base": theta}, seed=seed)
        os.utime("m.gguf", (0, 0))
        results.append(logits("m.gguf"))
        assert np.allclose(results[-1], logits("m"), atol=1e-4) == (theta == 500)


def test_a_model_in_several_files(tfl):
    write_twins("m", "qwen3", split_max_tensors=5)
    assert_close(logits("m-00001-of-00003.gguf"), logits("m"))
    assert "is part 2 of a model in 3 files" in tfl("validate", "m-00002-of-00003.gguf").err
    os.remove("m-00003-of-00003.gguf")
    assert "m-00003-of-00003.gguf does not exist" in tfl("validate", "m-00001-of-00003.gguf").err


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"keys": {"qwen3.expert_count": 8}}, "qwen3.expert_count: 8"),
        ({"keys": {"qwen3.logit_scale": 0.5}}, "qwen3.logit_scale: 0.5"),
        ({"keys": {"qwen3.rope.dimension_count": 32}}, "qwen3.rope.dimension_count: 32"),
        ({"keys": {"qwen3.rope.scaling.type": "longrope"}}, "longrope"),
        ({"keys": {"qwen3.attention.head_count": [4, 2]}}, "qwen3.attention.head_count: [4, 2]"),
        ({"keys": {"qwen3.attention.head_count": 0}}, "head_count is 0"),
        ({"keys": {"qwen3.block_count": None}}, "has no qwen3.block_count"),
        ({"keys": {"qwen3.block_count": 10**9}}, "block_count is more than"),
        ({"keys": {"general.architecture": "mamba"}}, "the architecture 'mamba'"),
        ({"keys": {"general.type": "adapter"}}, "general.type: adapter"),
        ({"keys": {"tokenizer.ggml.pre": "chameleon"}}, "tokenizer.ggml.pre: chameleon"),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer.ggml.model: rwkv"),
        ({"types": ["Q4_1"]}, "output.weight as Q4_1"),
        ({"more": {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}}, "blk.0.attn_sinks.weight"),
        ({"more": {"blk.0.ffn_down.bias": np.ones(256, np.float32)}}, "down_proj.bias"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tfl, options, named):
    write_twins("m", "qwen3", **options)
    outcome = tfl("run", "m.gguf", "--feed", "input_ids=[[1]]", "--device", "numpy")
    assert outcome.code != 0 and named in outcome.err


def test_a_damaged_file_gets_an_error(tfl):
    write_twins("m", "qwen3")
    whole, huge = Path("m.gguf").read_bytes(), struct.pack("<Q", 2**61)
    tokens = whole.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8  # Where they are counted.
    cases = [whole[:size] for size in (0, 3, 20, 500, tokens + 99, len(whole) - 40)]
    cases += [whole[:at] + huge + whole[at + 8 :] for at in (0, 8, 16, 24, tokens, tokens + 8)]
    for data in cases:
        Path("m.gguf").write_bytes(data)
        assert "damaged" in tfl("run", "m.gguf", "--feed", "input_ids=[[1]]").err


@pytest.mark.slow
def test_no_damage_to_the_header_gives_a_traceback(tfl):
    write_twins("m", "llama 3")
    whole, rng = Path("m.gguf").read_bytes(), np.random.default_rng(0)
    places = np.r_[:900, whole.index(b"tokenizer.ggml.merges") : whole.index(b"rope_freqs") + 50]
    for at in rng.choice(places, 300):
        Path("m.gguf").write_bytes(whole[:at] + bytes([rng.integers(256)]) + whole[at + 1 :])
        tfl("predict", "m.gguf", "{text: hi}", "--max-tokens", 1, "--device", "numpy")


def test_only_the_named_file_is_downloaded_and_only_once(tfl, folder, monkeypatch):
    write_twins("m", "qwen3", split_max_tensors=9)
    names, repository = [f"q4_k_m/{path}" for path in sorted(Path().glob("*.gguf"))], folder / "models--org--tiny"
    write_files(repository, {"refs/main": "abc", "blobs/-": "", "snapshots/abc/q4_k_m/-": ""})

    def download(name, file, revision):
        blob = Path(file).relative_to("q4_k_m").rename(repository / "blobs" / str(names.index(file)))
        (link := repository / "snapshots/abc" / file).symlink_to(blob)
        return link

    monkeypatch.setenv("HF_ASSETS_CACHE", "assets")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: ["f16.gguf", *names])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert f"as in hf:org/tiny/{names[0]}" in tfl("validate", "hf:org/tiny").err
    assert tfl("validate", f"hf:org/tiny/{names[0]}").code == 0
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_close(logits(f"hf:org/tiny/{names[0]}"), logits("m"))
