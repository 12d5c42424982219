"""The llama sample, against itself without its cache, and against the `transformers` library."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import SAMPLES, assert_close
from tfl import api

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def sample(tfl):
    assert tfl("new", "llama", ".").code == 0


def _configure(**changes):
    Path("config.json").write_text(json.dumps(json.loads(Path("config.json").read_text()) | changes))


@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_the_cache_gives_the_logits_of_the_whole_text(sample, device):
    tokens = np.random.default_rng(0).integers(0, 256, 40)
    whole = api.load("llama.yaml", device="numpy").run({"tokens": tokens}, "logits.all")["logits.all"]
    session = api.load("llama.yaml", device=device)
    pieces = [
        session.run({"tokens": piece}, "logits.all")["logits.all"] for piece in np.split(tokens, [33, 34, 35, 38])
    ]
    assert_close(np.concatenate(pieces), whole)


def test_top_p_keeps_the_fewest_tokens_that_reach_it(sample):
    session = api.load("llama.yaml", set={"temperature": 1, "top_p": 0.75})
    scores = np.full((1, 256), -50, np.float32)
    scores[0, :4] = np.log([0.2, 0.5, 0.01, 0.29])
    drawn = [session.run({"logits": scores})["next"][0] for _ in range(100)]
    assert set(drawn) == {1, 3} and 0.5 < drawn.count(1) / 100 < 0.77


def test_it_stops_when_the_cache_is_full(sample, tfl):
    _configure(eos_token_id=[300, 301])
    flags = ["--set", "window=5", "--carry", "tokens=next", "--until", "finished", "--fetch", "next", "--raw"]
    assert len(tfl("run", "llama.yaml", "--feed", "tokens=[1,2,3]", *flags).out.split()) == 3
    assert "the cache is full" in tfl("run", "llama.yaml", "--feed", "tokens=[1,2,3,4,5,6]", *flags).err


@pytest.mark.parametrize("change", [{"model_type": "qwen2"}, {"rope_scaling": {"type": "yarn"}}, {"mlp_bias": True}])
def test_another_kind_of_model_is_refused(sample, tfl, change):
    _configure(**change)
    assert "does not compute" in tfl("run", "llama.yaml").err


def test_a_missing_setting_is_named(sample, tfl):
    _configure(hidden_size=None)
    assert "finds no hidden_size in config.json" in tfl("validate", "llama.yaml").err


@pytest.mark.slow
def test_other_sizes_match_transformers(sample):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 99}
    rope |= {"original_max_position_embeddings": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2, rope_parameters=rope)
    config.initializer_range = 0.2
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(".")
    tokens = np.arange(50)
    ours = api.load("llama.yaml", restore="model.safetensors").run({"tokens": tokens}, "logits.all")["logits.all"]
    assert_close(ours, model(torch.tensor(tokens[None])).logits[0].detach().numpy(), 1e-4)


@pytest.mark.slow
def test_the_published_model_gives_the_tokens_of_transformers(tfl):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        shutil.copy(pytest.importorskip("huggingface_hub").hf_hub_download(PUBLISHED, name), name)
    shutil.copy(SAMPLES / "llama.yaml", ".")
    tokenizer = transformers.AutoTokenizer.from_pretrained(PUBLISHED)
    model = transformers.AutoModelForCausalLM.from_pretrained(PUBLISHED, dtype=torch.float32)
    prompt = tokenizer("Once upon a time", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=50, do_sample=False)[0, prompt.input_ids.shape[1] :]
    flags = ["--text", "tokens=Once upon a time", "--decode", "next", "--carry", "tokens=next", "--steps", 50]
    outcome = tfl("run", "llama.yaml", "--restore", "model.safetensors", *flags)
    assert len(expected) == 50 and outcome.out == tokenizer.decode(expected) + "\n"


def test_an_optimized_graph_holds_the_settings_that_it_read(tfl):
    Path("c.json").write_text('{"size": 3, "rope": {"kind": "slow"}}')
    graph = """nodes:
      x: placeholder(float64, [])
      y: x * setting('c.json', 'size') + setting('c.json', 'missing', x)
      kind: setting('c.json', ['rope', 'kind'])"""
    Path("out").mkdir()
    assert tfl("optimize", "g.yaml", "-o", "out/o.yaml", "--passes", "prune", graph=graph).code == 0
    Path("c.json").unlink()
    assert tfl("run", "out/o.yaml", "--feed", "x=2", "--json").json == {"y": 8, "kind": "slow"}
