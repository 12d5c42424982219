"""Published image models give the answers of transformers."""

import json
from pathlib import Path

import pytest
from picture_answers import FIXTURE, reference, tiny_answers

from support.tiny_encoders import assert_alike
from support.tiny_image_models import CASES, write_case, write_pictures
from support.tiny_models import write_files
from tfl.graphio.importers.published.hub import hub_folder

EXPECTED = json.loads(FIXTURE.read_text("utf-8"))


def answers(tfl, model, *flags):
    rows = tfl("predict", model, "pictures", "--json", *flags).lines
    return [{"label": row["label"], "score": row["score"]} for row in rows]


@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_a_tiny_model_gives_the_recorded_answers(tfl, name, device):
    write_case("model", name), write_pictures("pictures")
    assert_alike(answers(tfl, "model", "--device", device), EXPECTED[name])


def test_its_graph_file_gives_them_too(tfl):
    write_case("model", "resnet"), write_pictures("pictures")
    assert tfl("convert", "model", "-o", "resnet.yaml").code == 0
    assert_alike(answers(tfl, "resnet.yaml", "--batch-size", 3), EXPECTED["resnet"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"do_pad": True}, "has do_pad, which tfl does not compute"),
        ({"image_processor_type": "DonutImageProcessor"}, "is for the preprocessor DonutImageProcessor"),
        ({"size": {"shortest_edge": 16, "longest_edge": 24}}, "size is {"),
        ({"size": 10**9}, "within the limit"),
        ({"image_std": [1, 2]}, "image_std is [1, 2]"),
        ({"resample": "cubic"}, "resample is cubic"),
    ],
)
def test_a_preprocessor_that_tfl_does_not_compute_is_refused(tfl, setting, message):
    write_case("model", "vit"), write_pictures("pictures")
    write_files("model", {"preprocessor_config.json": CASES["vit"][1] | setting})
    outcome = tfl("predict", "model", "pictures")
    assert (outcome.code, outcome.out, message in outcome.err) == (1, "", True), outcome.err


@pytest.mark.oracle
def test_the_recorded_answers_are_those_of_transformers():
    pytest.importorskip("transformers")
    assert_alike(EXPECTED, tiny_answers())


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_published_model(tfl, name):
    pytest.importorskip("transformers")
    paths = write_pictures(Path("pictures"))
    assert_alike(answers(tfl, f"hf:{name}"), reference(hub_folder(f"hf:{name}"), paths), 2e-4)
