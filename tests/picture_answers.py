"""Records transformers' answers for the tiny image models: PYTHONPATH=tests python tests/picture_answers.py"""

import json
import tempfile
from pathlib import Path

from support.tiny_image_models import CASES, write_case, write_pictures

FIXTURE = Path(__file__).parent / "fixtures/published/pictures.json"


def reference(model, paths):
    from transformers import pipeline

    return [answers[0] for answers in pipeline("image-classification", str(model))(paths)]


def tiny_answers():
    with tempfile.TemporaryDirectory() as folder:
        paths = write_pictures(Path(folder, "pictures"))
        for name in CASES:
            write_case(Path(folder, name), name)
        return {name: reference(Path(folder, name), paths) for name in CASES}


if __name__ == "__main__":
    FIXTURE.write_text(json.dumps(tiny_answers(), indent=1) + "\n", "utf-8")
