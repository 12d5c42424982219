"""The guides' commands go from raw files to named answers."""

import csv
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import SAMPLES, examples
from support.tiny_language_models import write_language_model


def follow(tfl, page):
    return run_commands(tfl, "".join(examples(f"docs/{page}", "sh")).replace(" && ", "\n").splitlines())


def run_commands(tfl, commands):
    """Gives what each printed."""
    printed = []
    for command in commands:
        program, *words = shlex.split(command)
        if program == "cd":
            os.chdir(*words)
        elif program == "hf":
            subprocess.run([Path(sys.executable).with_name(program), *words], check=True)
        else:
            outcome = tfl(*words)
            assert outcome.code == 0 and "warning" not in outcome.err, outcome.err
            printed.append(outcome.out)
    return printed


def column(name, file="answers.csv"):
    return [row[name] for row in csv.DictReader(Path(file).read_text().splitlines())]


@pytest.mark.parametrize(
    ("page", "samples"),
    [("guide-table", "table"), ("finetuning", "pictures messages"), ("guide-forecast", "forecast")],
)
def test_the_sources_in_a_guide_are_its_samples(page, samples):
    for sources, name in zip(examples(f"docs/{page}.md", "yaml"), samples.split(), strict=True):
        sample = [line.strip() for line in (SAMPLES / f"{name}.yaml").read_text("utf-8").splitlines()]
        assert all(line.strip() in sample for line in sources.splitlines())


@pytest.mark.slow
def test_a_table(tfl):
    follow(tfl, "guide-table.md")
    assert column("tag") == column("tag", "new_penguins.csv")
    assert column("species") == ["Adelie"] * 5 + ["Gentoo"] * 3 + ["Chinstrap"] * 2


@pytest.mark.slow
def test_a_forecast(tfl):
    follow(tfl, "guide-forecast.md")
    assert column("date", "forecast.csv") == column("date", "weather.csv")[13:]
    highs, forecast = np.float64(column("temp_max", "weather.csv")), np.float64(column("forecast_2", "forecast.csv"))
    assert np.abs(forecast[-253:-3] - highs[-250:]).mean() < 0.9 * np.abs(highs[-253:-3] - highs[-250:]).mean()


@pytest.mark.slow
def test_pictures(tfl):
    for heading, name in (("Pictures", "label"), ("With a graph of your own", "answer")):
        follow(tfl, f"finetuning.md#{heading}")
        assert column("path") == sorted(map(str, Path("pictures/new_clothes").iterdir()))
        assert sorted(column(name)) == sorted(["bag", "dress", "sneaker", "trousers"] * 2)


@pytest.mark.slow
def test_sentences(tfl):
    assert "delivery" in follow(tfl, "finetuning.md#Texts")[-1]
    assert column("label") == ["billing", "delivery", "account"]


@pytest.mark.slow
def test_chats(tfl):
    follow(tfl, "guide-chat.md")
    assert not any("Ahoy" in answer for answer in column("answer", "before.csv"))
    assert [(answer[:5], answer[-7:]) for answer in column("answer")] == [("Ahoy!", "Squawk!")] * 4


def test_the_chat_sample_needs_no_published_model(tfl):
    write_language_model("base")
    assert tfl("new", "chats", "--json").json["files"] == ["chats/chats.jsonl", "chats/questions.txt"]
    assert (
        tfl("eval", "base", "chats/chats.jsonl", "--json", "--batch-size", 75, "--device", "numpy").json["examples"]
        == 75
    )


@pytest.mark.slow
def test_the_picture_sample_runs_without_its_published_weights(tfl):
    tfl("new", "pictures", ".")
    flags = ["--set", "side=16", "--device", "numpy"]
    assert tfl("train", "pictures.yaml", "--steps", 1, "--batch-size", 4, *flags).code == 0
    assert (
        tfl("predict", "pictures.yaml", "new_clothes", "--restore", "runs/pictures", "-o", "answers.csv", *flags).code
        == 0
    )
    assert len(column("answer")) == 8 and set(column("answer")) <= set(os.listdir("clothes"))


@pytest.mark.slow
def test_the_commands_at_the_top_of_the_sentence_sample(tfl):
    tfl("new", "sentences", ".")
    run_commands(tfl, [line[2:] for line in Path("sentences.yaml").read_text().splitlines()[:3]])
    assert column("answer") == ["billing", "delivery", "account"]


def test_the_message_sample_needs_no_published_model(tfl):
    tfl("new", "messages", ".")
    assert tfl("train", "messages.yaml", "--epochs", 1, "--device", "numpy").code == 0
    assert tfl("predict", "runs/messages", "new_messages.txt", "-o", "answers.csv", "--device", "numpy").code == 0
    assert len(column("answer")) == 3 and set(column("answer")) <= {"billing", "delivery", "account"}
