"""The GPT-2 sample reads a published file as it is, and generates from its cache what the whole text would give."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DEVICES, SAMPLES, assert_close

GRAPH = SAMPLES / "gpt2.yaml"
CARRY = ["--carry", "tokens=next", "--carry", "cache=next.cache", "--carry", "position=next.position"]
SIZES = {"vocabulary": 40, "positions": 16, "width": 12, "heads": 3, "depth": 2, "window": 9}
TINY = [flag for name, size in SIZES.items() for flag in ("--set", f"{name}={size}")]
PROMPT = [7, 31, 2]


def random_weights():
    width = SIZES["width"]
    layer = {"ln_1": [width], "ln_2": [width], "attn.c_attn": [width, 3 * width], "attn.c_proj": [width, width]}
    layer |= {"mlp.c_fc": [width, 4 * width], "mlp.c_proj": [4 * width, width]}
    modules = {f"h.{i}.{name}": shape for i in range(SIZES["depth"]) for name, shape in layer.items()}
    shapes = {"wte.weight": [SIZES["vocabulary"], width], "wpe.weight": [SIZES["positions"], width]}
    for name, shape in (modules | {"ln_f": [width]}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(3)
    return {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def logits_of(weights, tokens):
    """GPT-2 on a whole text, with no cache."""

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens].astype(np.float64) + weights["wpe.weight"][: len(tokens)]
    for h in (f"h.{i}" for i in range(SIZES["depth"])):
        parts = np.split(linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 3, 1)
        heads = []
        for q, k, v in zip(*(np.split(part, SIZES["heads"], 1) for part in parts), strict=True):
            powers = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
            heads.append(powers / powers.sum(1, keepdims=True) @ v)
        x = x + linear(np.hstack(heads), f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(u * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))) / 2, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def generate(tfl, file, prompt, steps, *flags):
    """Each new token, every position's logits, and how many times a step was compiled."""
    options = ["--restore", file, "--feed", f"tokens={prompt}", "--steps", steps, "--json", "-v"]
    outcome = tfl("run", GRAPH, *options, "--fetch", "next", "--fetch", "logits", *CARRY, *flags)
    lines = outcome.lines
    logits = np.concatenate([line["logits"] for line in lines])
    return [line["next"][0] for line in lines], logits, outcome.err.count("running on")


@pytest.mark.parametrize(
    ("device", "prefix"),
    [
        ("numpy", ""),
        ("cpu", "transformer."),
        *(pytest.param(d, "transformer.", marks=pytest.mark.slow) for d in ("numpy", "opencl")),
    ],
)
def test_the_cache_gives_the_logits_of_the_whole_text(tfl, device, prefix):
    weights = random_weights()
    save_file({prefix + name: array for name, array in weights.items()}, "tiny.safetensors")
    flags = [*TINY, "--device", device, "--set", f"prefixed={bool(prefix)}"]
    tokens, logits, compiled = generate(tfl, "tiny.safetensors", PROMPT, 8, *flags)
    expected = logits_of(weights, PROMPT + tokens[:-1])
    assert_close(logits, expected, 1e-4)
    assert tokens == expected[len(PROMPT) - 1 :].argmax(1).tolist()
    assert compiled == 2  # The prompt, and then any one token.


def test_a_full_cache_stops_the_run(tfl):
    outcome = tfl("run", GRAPH, *TINY, *CARRY, "--steps", 12, "--raw", "--set", "temperature=1", "--device", "numpy")
    assert (outcome.code, len(outcome.out.split())) == (1, 10)
    assert "--set window=N" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_distilgpt2_matches_transformers(tfl, device):
    torch, transformers, hub = map(pytest.importorskip, ("torch", "transformers", "huggingface_hub"))
    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode("Alan Turing was a")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    with torch.no_grad():
        text = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
        expected = model(text[:, :-1]).logits[0].numpy()
    file = hub.hf_hub_download(name, "model.safetensors")
    tokens, logits, compiled = generate(tfl, file, prompt, 20, "--device", device)
    assert prompt + tokens == text[0].tolist()
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert compiled == 2
