"""`tfl train MODEL DATA` fine-tunes a published model, and writes one."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from support import tiny_encoders, tiny_image_models
from support.tiny_encoders import assert_alike
from tfl import api
from tfl.engine.inference.dataset import Dataset

slow = pytest.mark.slow
# Labels that would be an expression, or a second text, if they were taken for one.
TEAMS = {"cat": "the 'cat' team", "dog": "zeros([1]) and more"}
QUICKLY = ("--device", "numpy", "--learning-rate", 0.02, "--steps", 30)


def base(family):
    name = next(name for name in tiny_encoders.CASES if name.startswith(family))
    tiny_encoders.write_case("base", name)


@pytest.fixture
def texts(folder):
    rows = [
        (i, f"the {word} is in town {i}", TEAMS[word], 1000 + i % 2 * 500.5)
        for i, word in enumerate(["cat", "dog"] * 12)
    ]
    with open("tickets.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "message", "team", "price"), *rows])
    return [row[1] for row in rows]


@pytest.fixture
def pictures(folder):
    for i in range(12):
        Path("pictures", name := ("dark", "light")[i % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(i).integers(0, 100, (20, 30, 3), np.uint8) + np.uint8(150 * (i % 2))
        Image.fromarray(pixels).save(f"pictures/{name}/{i}.png")
    return sorted(map(str, Path("pictures").glob("*/*")))


def predicted(tfl, model, source, *columns):
    return [{name: row[name] for name in columns} for row in tfl("predict", model, source, "--json").lines]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("distilbert", ()),
        ("bert", ("--lora", 2)),
        *(pytest.param(family, ("--lora", 3), marks=slow) for family in ("roberta", "xlm-roberta")),
        # At the higher rate, these random weights collapse to one answer.
        pytest.param("mpnet", ("--lora", 3, "--learning-rate", 0.005, "--steps", 80), marks=slow),
    ],
)
def test_an_encoder_learns_its_labels(tfl, texts, family, flags):
    base(family)
    summary = tfl("train", "base", "tickets.csv", "--target", "team", "--out", "tuned", "--json", *QUICKLY, *flags).json
    assert summary["model"] == "tuned"
    config = json.loads(Path("tuned/config.json").read_text())
    assert config["id2label"] == {"0": TEAMS["cat"], "1": TEAMS["dog"]}
    assert config["architectures"][0].endswith("ForSequenceClassification")
    assert not any("lora" in name for name in load_file("tuned/model.safetensors"))
    Path("new.txt").write_text("\n".join(texts))
    found = predicted(tfl, "tuned", "new.txt", "label", "score")
    assert [row["label"] for row in found] == list(TEAMS.values()) * 12
    assert_alike(found, predicted(tfl, "tuned/training", "new.txt", "label", "score"))
    assert tfl("eval", "tuned", "--json").json["accuracy"] == summary["validation"]["accuracy"] == 1


def test_a_number_is_learnt_in_its_own_units(tfl, texts):
    base("distilbert")
    api.train(
        "base",
        "{file: tickets.csv, columns: [message]}",
        target="price",
        out="tuned",
        device="numpy",
        learning_rate=0.01,
        steps=60,
    )
    scores = [row["score"] for row in api.load("tuned").predict(texts[:4])]
    np.testing.assert_allclose(scores, [1000, 1500.5] * 2, atol=120)


def test_a_run_resumes_and_a_tuned_model_keeps_its_head(tfl, texts):
    base("distilbert")
    command = ("train", "base", "tickets.csv", "--target", "team", *QUICKLY[:4])
    assert tfl(*command, "--steps", 4, "--out", "whole").code == tfl(*command, "--steps", 2, "--out", "parts").code == 0
    assert "already holds a run" in tfl(*command, "--steps", 4, "--out", "parts").err
    assert tfl(*command, "--steps", 4, "--out", "parts", "--resume").code == 0
    assert tfl("train", "whole", "tickets.csv", "--target", "team", "--steps", 0, "--out", "again").code == 0
    assert len({Path(name, "model.safetensors").read_bytes() for name in ("whole", "parts", "again")}) == 1


def test_a_run_resumes_only_as_it_began(tfl, texts):
    base("distilbert")
    command = ("train", "base", "tickets.csv", "--target", "team", "--out", "tuned", *QUICKLY[:4], "--steps", 1)
    assert tfl(*command, "--lora", 2).code == 0
    assert "has --lora 2" in tfl(*command, "--resume").err
    config = Path("base/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"activation": "silu"}))
    assert "other settings" in tfl(*command, "--lora", 2, "--resume").err
    assert "silu" not in Path("tuned/config.json").read_text()
    Path("tuned/config.json").unlink()  # As if it had been stopped.
    assert len(predicted(tfl, "tuned", "tickets.csv", "label")) == len(texts)


@pytest.mark.parametrize("columns", ["body", "body, text"])
def test_a_tuned_model_reads_a_table_as_training_did(tfl, texts, columns):
    base("bert")
    rows = "".join(f"a dog is in town,{text},{text.split()[1]}\n" for text in texts)
    Path("t.csv").write_text("text,body,label\n" + rows)
    data = f"{{file: t.csv, columns: [{columns}], max_length: 7}}"
    assert tfl("train", "base", data, "--target", "label", "--out", "tuned", *QUICKLY[:4], "--steps", 3).code == 0
    expected = predicted(tfl, "tuned/training", "t.csv", "score")
    assert_alike(predicted(tfl, "tuned", "t.csv", "score"), expected)
    assert_alike(predicted(tfl, "tuned", data, "score"), expected)
    assert predicted(tfl, "tuned", "{file: t.csv, max_length: 30}", "score") != expected
    assert tfl("predict", "tuned", "t.csv", "--keep", "label").out.startswith("label,predicted_label,score\ncat,")


def test_the_target_is_never_taken_for_a_text(tfl, texts):
    base("distilbert")
    assert tfl("train", "base", "tickets.csv", "--target", "team", "--out", "tuned", "--steps", 0).code == 0
    Path("new.csv").write_text(Path("tickets.csv").read_text().replace("message", "note"))
    expected = predicted(tfl, "tuned", "tickets.csv", "score")
    assert predicted(tfl, "tuned", "new.csv", "score") == expected
    piped = tfl("predict", "tuned", "-", "--json", stdin="text\n" + "\n".join(texts)).lines
    assert [row["score"] for row in piped] == [row["score"] for row in expected]


@pytest.mark.parametrize(("name", "flags"), [("resnet", ("--lora", 2)), pytest.param("vit", (), marks=slow)])
def test_an_image_model_learns_from_a_folder_or_a_table(tfl, pictures, name, flags):
    tiny_image_models.write_case("base", name)
    Path("list.csv").write_text("kind,file\n" + "".join(f"{Path(path).parent.name},{path}\n" for path in pictures))
    assert tfl("train", "base", "pictures", "--out", "tuned", *QUICKLY, *flags).code == 0
    assert tfl("train", "base", "list.csv", "--target", "kind", "--out", "listed", *QUICKLY, *flags).code == 0
    found = predicted(tfl, "tuned", "pictures", "label", "score")
    assert [row["label"] for row in found] == ["dark"] * 6 + ["light"] * 6
    assert_alike(found, predicted(tfl, "tuned/training", "pictures", "label", "score"))
    assert_alike(found, predicted(tfl, "listed", "pictures", "label", "score"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("base", "needs data"),
        ("base tickets.csv", "which column to learn; tickets.csv has id, message, team and price"),
        ("base tickets.csv --target teem", "teem"),
        ("base tickets.csv --target message", "24 classes for 24 examples"),
        ("base absent.csv --target team", "absent.csv does not exist"),
        ("base tickets.csv --target team --out base", "is the model that is being fine-tuned"),
        ("base pictures", "the model takes texts, and pictures holds pictures"),
        ("g.yaml tickets.csv --target team", "is no published model"),
    ],
)
def test_what_cannot_be_tuned_is_refused(tfl, texts, pictures, words, message):
    base("distilbert")
    outcome = tfl("train", *words.split(), graph="nodes: {x: 1}")
    assert (outcome.code, message in outcome.err, Path("runs").exists()) == (1, True, False), outcome.err


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "mpnet", "xlm-roberta", "resnet", "vit"])
def test_transformers_loads_the_folder_whole(tfl, texts, pictures, name):
    transformers = pytest.importorskip("transformers")
    is_of_pictures = name in tiny_image_models.CASES
    tiny_image_models.write_case("base", name) if is_of_pictures else base(name)
    data = ["pictures"] if is_of_pictures else ["tickets.csv", "--target", "team"]
    assert tfl("train", "base", *data, "--out", "tuned", "--lora", 2, *QUICKLY[:4], "--steps", 3).code == 0
    kind = "Image" if is_of_pictures else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification")
    assert not any(model.from_pretrained("tuned", output_loading_info=True)[1].values())
    theirs = transformers.pipeline(f"{'image' if is_of_pictures else 'text'}-classification", "tuned")
    expected = [row[0] for row in theirs(pictures)] if is_of_pictures else theirs(texts)
    Path("new.txt").write_text("\n".join(texts))
    assert_alike(predicted(tfl, "tuned", "pictures" if is_of_pictures else "new.txt", "label", "score"), expected)


def test_texts_of_similar_length_share_a_batch():
    lengths = np.random.default_rng(0).integers(1, 100, 1003)

    class Texts(Dataset):
        lengths = None

    data = Texts({}, np.arange(1003), grouped_by=8)
    data.lengths = lengths
    first, second = (data.order(epoch, seed=1) for epoch in range(2))
    assert sorted(first) == list(range(1003))
    assert lengths[first[:1000]].reshape(-1, 8).max(1).mean() < 1.1 * lengths.mean()
    assert len({frozenset(batch) for order in (first, second) for batch in order[:1000].reshape(-1, 8)}) == 250


@pytest.mark.parametrize("target", ["team", "price", "stars"])
def test_a_row_without_a_target_is_left_out(tfl, texts, target):
    base("distilbert")
    header, *rows = Path("tickets.csv").read_text().splitlines()
    lines = [f"{header},stars", *(f"{row},{i % 3}" for i, row in enumerate(rows)), "99,the cat has no label,,,"]
    Path("tickets.csv").write_text("\n".join(lines))
    source = "{file: tickets.csv, columns: [message]}"
    outcome = tfl("train", "base", source, "--target", target, "--steps", 1, "--device", "numpy", "--json")
    assert np.isfinite(outcome.json["loss"]) and f"left out 1 row with no {target}" in outcome.err
    assert (
        len(json.loads(Path("runs/tuned/config.json").read_text())["id2label"])
        == {"team": 2, "price": 1, "stars": 3}[target]
    )


def test_a_tuning_goes_on_only_by_its_own_command_and_reads_no_other_column_unasked(tfl, texts):
    base("distilbert")
    command = ["train", "base", "tickets.csv", "--target", "team", "--out", "tuned", "--steps", 1, "--device", "numpy"]
    assert tfl(*command).code == 0
    Path("misspelt.csv").write_text("id,mesage,subject\n1,cat,the dog is in town\n")
    assert "lacks message, which training read, and has id" in tfl("predict", "tuned", "misspelt.csv").err
    Path("other.json").write_text('[{"subject": "the dog is in town"}]')
    assert "lacks message, which training read, so tfl reads subject" in tfl("predict", "tuned", "other.json").err
    for model in ("tuned", "tuned/training"):
        assert "--out tuned --resume" in tfl("train", model, "--resume", "--steps", 3).err
    Path("tuned/config.json").unlink()  # As where the run was stopped.
    assert "--out tuned --resume" in tfl("train", "tuned", "--resume").err
