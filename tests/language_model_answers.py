"""transformers' greedy answers for the tiny decoders. Run this file to record them again; it needs transformers."""

import json
import tempfile
from pathlib import Path

from support.tiny_language_models import CONFIGS, write_language_model

FIXTURE = Path(__file__).parent / "fixtures/published/language_models.json"
GENERATION = {"eos_token_id": [2, 70, 71, 72], "max_new_tokens": 24, "repetition_penalty": 1.3}  # Answers end unevenly.
_STORY = "the user and the other ran"
TEXTS = ["a", "Zoë's café 😀\n\n", _STORY * 3, _STORY * 3 + " home", " b"]
CHATS = [
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}],
    [{"role": "user", "content": _STORY}, {"role": "assistant", "content": "and?"}, {"role": "user", "content": "é"}],
]


def greedy_answers(folder, prompts, **options):
    """A text is continued as it is."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    ends, answers = torch.tensor(model.generation_config.eos_token_id).ravel().tolist(), []
    for prompt in prompts:
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, **options)[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append(tokenizer.decode(ids[: -1 if ids[-1] in ends else None], skip_special_tokens=True))
    return answers


def tiny_answers():
    answers = {}
    with tempfile.TemporaryDirectory() as root:
        for name in CONFIGS:
            write_language_model(folder := str(Path(root, name)), name, generation=GENERATION)
            answers[name] = greedy_answers(folder, [*TEXTS, *CHATS])
    return answers


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(rows)}" for name, rows in tiny_answers().items())
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
