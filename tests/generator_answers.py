"""transformers' answers for the tiny encoder-decoders. Run this file to record them again; it needs transformers."""

import json
import tempfile
from pathlib import Path

import soundfile
import soxr

from support.tiny_generators import CASES, TEXTS, write_case, write_sounds

FIXTURE = Path(__file__).parent / "fixtures/published/generators.json"


def _loaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    return model


def text_answers(folder, texts, **options):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), _loaded(AutoModelForSeq2SeqLM, folder)
    longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 10**9))
    inputs = (tokenizer(text, return_tensors="pt", truncation=True, max_length=longest) for text in texts)
    found = (model.generate(**one, **options)[0] for one in inputs)
    ends = model.generation_config.eos_token_id
    found = (ids[:-1] if isinstance(ends, list) and ids[-1] in ends else ids for ids in found)  # Some are letters.
    return [{"answer": tokenizer.decode(ids, skip_special_tokens=True).strip()} for ids in found]


def labels(folder, texts):
    from transformers import pipeline

    classify = pipeline("text-classification", folder)
    inputs = (text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]} for text in texts)
    return [classify([one], truncation=True)[0] for one in inputs]


def speech_answers(folder, sounds, **options):
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    processor, model = AutoProcessor.from_pretrained(folder), _loaded(AutoModelForSpeechSeq2Seq, folder)
    first_timestamp, answers = model.generation_config.no_timestamps_token_id + 1, []
    for path in sorted(Path(sounds).iterdir()):
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        samples = samples.mean(1) if rate == 16_000 else soxr.resample(samples.mean(1), rate, 16_000)
        is_long = len(samples) > processor.feature_extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(samples, sampling_rate=16_000, return_tensors="pt", **whole)
        ids = model.generate(**features, return_timestamps=is_long, **options)[0]
        answers.append({"answer": processor.decode(ids[ids < first_timestamp], skip_special_tokens=True).strip()})
    return answers


def tiny_answers():
    answers = {}
    with tempfile.TemporaryDirectory() as root:
        write_sounds(sounds := Path(root, "sounds"))
        for name, case in CASES.items():
            write_case(folder := str(Path(root, name)), name)
            of_texts = labels if "id2label" in case.config else text_answers
            answers[name] = speech_answers(folder, sounds) if case.is_speech else of_texts(folder, TEXTS)
    return answers


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(rows, ensure_ascii=False)}" for name, rows in tiny_answers().items())
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
