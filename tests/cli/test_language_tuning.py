"""`tfl train` and `tfl eval` on language models, and adapters as models. transformers and peft are the oracle."""

import json
import math
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tuning_answers
from safetensors.numpy import load_file, save_file

from support.gguf_files import write_twins
from support.tiny_adapters import ADAPTERS, CHATS, RATE, STEPS, chat, write_adapter, write_lines
from support.tiny_language_models import write_language_model
from tfl import api

slow = pytest.mark.slow
LOSSES = json.loads(tuning_answers.FIXTURE.read_text())
NUMPY = ("--device", "numpy")
AS_THE_ORACLE = ("--steps", STEPS, "--learning-rate", RATE, "--batch-size", len(CHATS))
WHOLE = [name for name, (_, settings) in ADAPTERS.items() if len(settings["target_modules"]) > 2]


def prepared(name="llama", **settings):
    write_adapter("adapter", "base", name, write_language_model("base", ADAPTERS[name][0], **settings))
    write_lines("chats.jsonl", [{"messages": messages} for messages in CHATS])


def loss(tfl, model, *flags):
    return tfl("eval", model, "chats.jsonl", "--json", *NUMPY, *flags).json["loss"]


def logged(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "training/metrics.jsonl").read_text().splitlines()]


def quick(names, count=2):
    return [name if i < count else pytest.param(name, marks=slow) for i, name in enumerate(names)]


@pytest.mark.parametrize("name", quick(WHOLE))
@pytest.mark.parametrize("device", quick(["numpy", "cpu"], 1))
def test_lora_follows_peft(tfl, name, device):
    prepared(name)
    flags = ("--lora", 4, "--out", "tuned", "--device", device, "--json", *AS_THE_ORACLE)
    assert tfl("train", "adapter", "chats.jsonl", *flags).json["tokens_per_s"] > 0
    assert [*logged("tuned"), loss(tfl, "tuned")] == pytest.approx(LOSSES[name], abs=2e-4)
    assert tfl("convert", "tuned", "-o", "merged").code == 0
    assert [loss(tfl, "merged"), loss(tfl, "tuned/training")] == pytest.approx([LOSSES[name][-1]] * 2, abs=2e-4)
    saved = [key for path in Path("tuned").rglob("*.safetensors") for key in load_file(path)]
    assert all("lora_" in key or key.endswith("iterations") for key in saved)


@pytest.mark.parametrize("name", quick(ADAPTERS, 1))
def test_tuning_all_the_weights_follows_transformers(tfl, name):
    prepared(name, generation={"eos_token_id": 2, "repetition_penalty": 1.1})
    assert tfl("train", "base", "chats.jsonl", "--out", "tuned", *NUMPY, *AS_THE_ORACLE).code == 0
    before = logged("tuned")
    shutil.rmtree("tuned/training")
    assert [*before, loss(tfl, "tuned")] == pytest.approx(LOSSES[f"all of {ADAPTERS[name][0]}"], abs=2e-4)
    for file in ("generation_config.json", "tokenizer_config.json"):
        assert Path("tuned", file).read_bytes() == Path("base", file).read_bytes()


@pytest.mark.parametrize("name", ["some layers", "patterns"])
def test_an_adapter_may_have_other_layers_ranks_and_scales(tfl, name):
    prepared(name)
    assert loss(tfl, "adapter") == pytest.approx(LOSSES[name][0], abs=2e-4)


def test_the_loss_is_a_mean_over_tokens_whatever_the_batch(tfl):
    prepared()
    expected = {"examples": 3, "loss": (mean := LOSSES["all of llama"][0]), "perplexity": math.exp(mean)}
    for size in (1, 2):
        assert tfl("eval", "base", "chats.jsonl", "--json", "--batch-size", size, *NUMPY).json == pytest.approx(
            expected, 1e-4
        )
    assert "no validation data" in tfl("eval", "base").err
    records = [{"messages": messages} for messages in CHATS]
    assert api.load("base", device="numpy").evaluate(records) == pytest.approx(expected, 1e-4)
    summary = api.train("base", records, lora=2, device="numpy", epochs=1, batch_size=2, learning_rate=0)
    assert {"examples": 3, "loss": summary["loss"], **summary["metrics"]} == pytest.approx(expected, 1e-4)


def test_a_column_system_is_the_system_message(folder):
    write_language_model("base")
    model, turns = api.load("base", device="numpy"), {"system": "Be brief.", "user": "cat", "assistant": "meow"}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    row = {"system": "Be brief.", "prompt": "cat", "completion": "meow"}
    assert model.evaluate([row]) == model.evaluate([{"messages": messages}])


def test_a_tuned_adapter_gives_the_answers_that_it_learnt(tfl):
    write_language_model("base")
    rows = [{"prompt": "cat", "completion": "meow"}, {"prompt": "dog", "completion": "woof"}]
    flags = ("--lora", 8, "--steps", 60, "--learning-rate", 0.01, "--out", "tuned", *NUMPY)
    assert "tokens/s" in tfl("train", "base", write_lines("rows.jsonl", rows), *flags).out
    assert [row["answer"] for row in tfl("predict", "tuned", "rows.jsonl", "--json", *NUMPY).lines] == ["meow", "woof"]
    assert tfl("chat", "tuned", *NUMPY, stdin="dog\n").out == "woof\n"
    assert tfl("show", "tuned", "--json").json["name"] == "llama"
    assert tfl("validate", "tuned").err == ""
    assert [run["steps"] for run in tfl("runs", ".", "--json").json["runs"]] == [60]
    Path("tuned/generation_config.json").write_text('{"max_new_tokens": 2}')
    assert api.load("tuned", device="numpy").generate("cat") == "me"


def test_a_stopped_run_is_a_model_and_resumes_to_the_same_bits(tfl):
    prepared()
    options = {"lora": 2, "steps": 6, "batch_size": 2, "device": "numpy"}
    api.train("base", "chats.jsonl", out="unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        api.train(
            "base",
            "chats.jsonl",
            out="tuned",
            **options,
            on_step=lambda at: at["step"] == 3 and signal.raise_signal(signal.SIGINT),
        )
    assert loss(tfl, "tuned") == pytest.approx(loss(tfl, "tuned/training"))
    api.train("base", "chats.jsonl", out="tuned", resume=True, **options)
    first, second = (Path(name, "adapter_model.safetensors").read_bytes() for name in ("tuned", "unbroken"))
    assert first == second


def test_an_adapter_finds_its_base_and_knows_another(tfl):
    prepared()
    train = ("train", "base", "chats.jsonl", "--lora", 2, "--steps", 1, "--out", "tuned", "--resume", *NUMPY)
    assert tfl(*train).code == 0
    before = loss(tfl, "tuned")
    os.mkdir("moved")
    shutil.move("tuned", "moved"), shutil.move("base", "moved")
    assert loss(tfl, "moved/tuned") == before
    shutil.move("moved/tuned", ".")
    assert "needs its base model" in tfl("chat", "tuned").err
    shutil.move("moved/base", ".")
    save_file({name: x * 1.01 for name, x in load_file("base/model.safetensors").items()}, "base/model.safetensors")
    assert all("has changed since" in tfl("eval", model, "chats.jsonl").err for model in ("tuned", "tuned/training"))
    assert "other weights" in tfl(*train).err


@slow
def test_an_adapter_keeps_the_quantization_that_it_was_tuned_over(tfl):
    prepared(hidden_size=64, intermediate_size=128)
    flags = ("--lora", 2, "--steps", 1, "--learning-rate", 0, "--out", "tuned", *NUMPY)
    assert "add --lora" in tfl("train", "base", "chats.jsonl", "--quantize", "int4").err
    assert tfl("train", "base", "chats.jsonl", "--quantize", "int4", *flags).code == 0
    quantized = loss(tfl, "base", "--quantize", "int4")
    assert [*logged("tuned"), loss(tfl, "tuned")] == pytest.approx([quantized] * 2, abs=1e-5)
    assert abs(loss(tfl, "base") - quantized) > 1e-3


@pytest.mark.parametrize(
    "setting",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}],
    ids=lambda setting: next(iter(setting)),
)
def test_an_adapter_that_is_more_than_lora_is_refused_by_name(tfl, setting):
    write_adapter("adapter", "base", "llama", write_language_model("base"), **setting)
    assert f"has {next(iter(setting))}:" in tfl("chat", "adapter").err


@pytest.mark.parametrize("layer", ["lm_head", "model.layers.7.mlp.up_proj"])
def test_no_change_of_an_adapter_is_left_out(tfl, layer):
    prepared()
    more = {f"base_model.model.{layer}.lora_{side}.weight": np.ones((4, 4), np.float32) for side in "AB"}
    save_file(load_file(path := "adapter/adapter_model.safetensors") | more, path)
    assert f"changes {layer}" in tfl("chat", "adapter").err


@slow
@pytest.mark.parametrize("name", ["llama 3", "gpt2", "gemma 3"])
def test_a_gguf_file_is_a_base_like_the_folder_of_its_weights(tfl, name):
    write_twins("twin", name)
    write_lines("chats.jsonl", [{"messages": messages} for messages in CHATS])
    for base, out in (("twin", "of_folder"), ("twin.gguf", "of_file")):
        outcome = tfl("train", base, "chats.jsonl", "--lora", 2, "--out", out, "--device", "cpu", *AS_THE_ORACLE)
        assert outcome.code == 0, outcome.err
    expected = [*logged("of_folder"), *[loss(tfl, "of_folder")] * 2]
    assert [*logged("of_file"), loss(tfl, "of_file"), loss(tfl, "of_file/training")] == pytest.approx(
        expected, abs=2e-4
    )
    assert tfl("chat", "of_file", "--max-tokens", 3, *NUMPY, stdin="Hello\n").code == 0
    assert sum(path.stat().st_size for path in Path("of_file/training/graph").rglob("*")) < 2**15
    assert "only with LoRA" in tfl("train", "twin.gguf", "chats.jsonl").err


@slow
def test_all_lengths_share_one_compiled_step(tfl):
    write_language_model("base", vocab_size=4200)
    write_lines("chats.jsonl", [{"messages": chat("a" * (1 + i * 9), "b" * (1 + i))} for i in range(19)])
    flags = ("--lora", 2, "--epochs", 1, "--batch-size", 6, "--device", "cpu", "-v")
    assert tfl("train", "base", "chats.jsonl", *flags).err.count("running on") == 2  # The other gives the perplexity.


@pytest.mark.oracle
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_and_transformers_load_what_tfl_writes(tfl, name):
    pytest.importorskip("peft")
    prepared(name)
    for out, flags in {"tuned": ("--lora", 3), "whole": ()}.items():
        assert tfl("train", "base", "chats.jsonl", "--out", out, *flags, *NUMPY, *AS_THE_ORACLE).code == 0
    assert tfl("convert", "tuned", "-o", "merged").code == 0
    for folder, parts in {"tuned": ("base", "tuned"), "merged": ("merged",), "whole": ("whole",)}.items():
        theirs = tuning_answers.loss_of(tuning_answers.loaded(*parts), folder).item()
        assert loss(tfl, folder) == pytest.approx(theirs, abs=2e-4)
    assert tuning_answers.losses(tuning_answers.loaded("base", "adapter"), "base") == pytest.approx(
        LOSSES[name], abs=2e-4
    )


def test_overwriting_leaves_nothing_of_the_old_model(tfl):
    prepared()
    train = ("train", "base", "chats.jsonl", "--steps", 1, "--out", "tuned", *NUMPY)
    assert tfl(*train, "--lora", 2).code == 0 and "--overwrite" in tfl(*train).err
    assert tfl(*train, "--overwrite", "--validation", "input_ids=missing.jsonl").code == 1
    assert Path("tuned/adapter_config.json").exists() and tfl(*train, "--lora", 2, "--resume").code == 0
    assert tfl(*train, "--overwrite").code == 0 and not list(Path("tuned").glob("adapter*"))
    assert "has no --lora" in tfl(*train, "--lora", 2, "--resume").err


def test_an_adapter_takes_an_earlier_checkpoint(tfl):
    prepared()
    train = ("train", "base", "chats.jsonl", "--lora", 2, "--learning-rate", RATE, "--checkpoint-every", 1, *NUMPY)
    assert tfl(*train, "--steps", 1, "--out", "short").code == tfl(*train, "--steps", 2, "--out", "long").code == 0
    earlier = ("--restore", min(Path("long/training/checkpoints").glob("step-*")))
    assert loss(tfl, "long", *earlier) == pytest.approx(loss(tfl, "short")) != loss(tfl, "long")
    assert tfl("predict", "long", "chats.jsonl", "--max-tokens", 1, *earlier, *NUMPY).code == 0
    assert "tunedd" in tfl("eval", "tunedd", "chats.jsonl").err


@pytest.mark.parametrize("flags", [["--lora", 2], pytest.param([], marks=slow)], ids=str)
def test_a_model_that_was_tuned_raw_is_used_raw(tfl, flags):
    prepared()
    write_lines("chats.jsonl", [{"prompt": "a b", "completion": " c a"}])
    assert (
        tfl("train", "base", "chats.jsonl", "--no-template", "--steps", 1, "--out", "tuned", *flags, *NUMPY).code == 0
    )
    assert not flags or tfl("convert", "tuned", "-o", "merged").code == 0
    model = "merged" if flags else "tuned"
    assert loss(tfl, "tuned") == loss(tfl, "tuned", "--no-template") == pytest.approx(loss(tfl, model))
    predict = ("chats.jsonl", "--max-tokens", 6, *NUMPY)
    assert tfl("predict", "tuned", *predict).out == tfl("predict", model, *predict, "--no-template").out
    assert tfl("predict", "base", *predict).out != tfl("predict", "base", *predict, "--no-template").out


def test_no_part_of_an_example_is_passed_over_in_silence(tfl):
    prepared()
    question, answer = {"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}

    def measured(**row):
        write_lines("row.jsonl", [row])
        return tfl("eval", "base", "row.jsonl", "--json", *NUMPY)

    whole = measured(messages=[question, answer | {"weight": 0}, question, answer]).json
    assert measured(messages=[question, answer, question], completion="c").json == whole
    assert "and not context" in measured(prompt="a", completion="b", context="c").err
    assert "has the weight '0'" in measured(messages=[question, answer | {"weight": "0"}]).err
    assert "is an empty answer" in measured(messages=[question, answer | {"content": ""}]).err


def test_conversations_as_bare_lists_are_the_same_chats(tfl):
    prepared()
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "b c"}] for text in ("a", "c a")]
    write_lines("chats.jsonl", [{"messages": chat} for chat in chats])
    write_lines("lists.jsonl", chats)
    Path("lists.json").write_text(json.dumps(chats, indent=2))
    Path("one.json").write_text(json.dumps(chats[0]))
    found = [tfl("eval", "base", file, "--json", *NUMPY).json for file in ("chats.jsonl", "lists.jsonl", "lists.json")]
    assert found[0]["examples"] == 2 and found == found[:1] * 3
    assert "are the messages of a conversation" in tfl("predict", "base", "one.json", *NUMPY).err
