"""What transformers and sentence-transformers answer. As a script, it writes the tiny encoders' answers to a fixture.

PYTHONPATH=tests python tests/encoder_answers.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np

FIXTURE = Path(__file__).parent / "fixtures/published/encoders.json"


def _labels(folder, inputs):
    from transformers import pipeline

    classify = pipeline("text-classification", folder)
    found = [
        classify([x if isinstance(x, str) else {"text": x[0], "text_pair": x[1]}], truncation=True)[0] for x in inputs
    ]
    return found if classify.model.config.num_labels > 1 else [{"score": row["score"]} for row in found]


def _reranked(folder, inputs):
    from sentence_transformers import CrossEncoder

    return [{"score": score} for score in CrossEncoder(folder).predict(inputs).tolist()]


def _embeddings(folder, inputs):
    from sentence_transformers import SentenceTransformer

    return [{"embedding": vector} for vector in SentenceTransformer(folder).encode(inputs).tolist()]


def _entities(folder, inputs):
    from transformers import pipeline

    def entity(text, found):
        start, end = int(found["start"]), int(found["end"])
        label, score = found["entity_group"], float(found["score"])
        return {"text": text[start:end], "label": label, "start": start, "end": end, "score": score}

    tag = pipeline("token-classification", folder, aggregation_strategy="first")
    return [{"entities": [entity(text, found) for found in tag(text)]} for text in inputs]


def _answers(folder, inputs):
    """transformers 5 has no pipeline for this, so every span of every window is tried on its model's logits."""
    import torch
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    longest, rows = min(384, tokenizer.model_max_length), []
    for question, context in inputs:
        cut = {"truncation": "only_second", "max_length": longest, "stride": min(128, longest // 2)}
        windows, spans = tokenizer(question, context, return_overflowing_tokens=True, **cut), []
        for window in windows.encodings:
            with torch.no_grad():
                logits = model(torch.tensor([window.ids]))
            inside = [i for i, part in enumerate(window.sequence_ids) if part == 1]
            hidden = torch.tensor([0.0 if i == 0 or i in inside else -np.inf for i in range(len(window))])
            starts, ends = ((x[0] + hidden).softmax(0).tolist() for x in (logits.start_logits, logits.end_logits))
            score, i, j = max((starts[i] * ends[j], i, j) for i in inside for j in inside if 0 <= j - i < 15)
            first, last = (window.word_to_chars(window.word_ids[at], 1) for at in (i, j))
            spans.append((score, first[0], last[1]))
        score, start, end = max(spans)
        rows.append({"answer": context[start:end], "score": score, "start": start, "end": end})
    return rows


REFERENCES = {
    "label": _labels,
    "pairs": _labels,
    "rerank": _reranked,
    "embedding": _embeddings,
    "entities": _entities,
    "answer": _answers,
}


def tiny_answers():
    from support.tiny_encoders import CASES, write_case

    found = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_case(folder, name)
            found[name] = REFERENCES[case.task](folder, case.inputs)
    return json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 6))


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(rows, ensure_ascii=False)}" for name, rows in tiny_answers().items()]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
