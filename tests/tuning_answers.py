"""What transformers and peft make of the tiny language models' chats and adapters. Run this file to record it again."""

import json
import tempfile
from pathlib import Path

from support.tiny_adapters import ADAPTERS, CHATS, RATE, STEPS, write_adapter
from support.tiny_language_models import write_language_model

FIXTURE = Path(__file__).parent / "fixtures/published/tuning.json"


def loaded(base, adapter=None):
    import peft
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(base, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return (peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()


def loss_of(model, folder):
    """The mean over the answers' tokens: all between an assistant's header and the end of its turn, with that."""
    import torch
    import transformers

    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0, 0
    header, end = tokenizer.encode("<|start|>assistant\n", add_special_tokens=False), tokenizer.eos_token_id
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        starts = [i + len(header) for i in range(len(ids)) if ids[i : i + len(header)] == header]
        places = torch.tensor([i for start in starts for i in range(start, ids.index(end, start) + 1)])
        logits = model(input_ids=torch.tensor([ids])).logits[0]
        total += torch.nn.functional.cross_entropy(logits[places - 1], torch.tensor(ids)[places], reduction="sum")
        count += len(places)
    return total / count


def losses(model, folder):
    """Before each step of Adam on all the chats, and after the last."""
    import torch

    optimizer, found = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], RATE), []
    for _ in range(STEPS + 1):
        (loss := loss_of(model, folder)).backward()
        optimizer.step(), optimizer.zero_grad()
        found.append(round(loss.item(), 5))
    return found


def tiny_answers():
    answers = {}
    with tempfile.TemporaryDirectory() as root:
        for name, (family, _) in ADAPTERS.items():
            base, adapter = Path(root, family), Path(root, "adapters", name)
            # PyTorch keeps the padding token's embedding still, and Gemma's would be the one that opens each chat here.
            write_adapter(adapter, base, name, write_language_model(base, family, pad_token_id=None))
            answers[f"all of {family}"] = losses(loaded(base), base)
            answers[name] = losses(loaded(base, adapter), base)
    return answers


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in tiny_answers().items())
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
