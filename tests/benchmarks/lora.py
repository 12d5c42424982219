"""Tunes a language model with LoRA, by `tfl train` and in transformers with peft, as whole processes.

    python tests/benchmarks/lora.py [--steps N] [--rounds N] [--answer-share X] [--sides tfl,float32,bfloat16]
    python tests/benchmarks/lora.py --losses
    python tests/benchmarks/lora.py --billion FOLDER

It needs torch, transformers and peft. Both sides adapt every linear layer of SmolLM2-135M-Instruct at rank 8, on two
chats of 256 tokens a step, with the loss on the answers. peft has a plain loop with the fused optimizer and fused
attention, and computes no logits before the first answer, all of which is quicker than its Trainer. It also runs in
bfloat16 where the processor has that. A step's time is the mean after the first, in the best round.

--losses prints each step's loss on both sides, from the same first adapter and on the same two chats.
--billion writes a model of Llama-3.2-1B's shape with random weights to FOLDER, and tunes that over 4 bits.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hardware import print_devices

MODEL, BATCH, TOKENS, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 256, 8
RATE = 5e-4
WORDS = "the of and to in is that it was for on are as with his they at be this from have or by one had not but"
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
TEMPLATE_TOKENS = 29  # What SmolLM2's template puts around a question and its answer, with its system prompt.


def write_chats(path, count, answer_share):
    """Each word is one token."""
    draw, answer = random.Random(0), round(TOKENS * answer_share)
    sizes = {"user": TOKENS - TEMPLATE_TOKENS - answer - 1, "assistant": answer - 1}
    chats = (
        [{"role": role, "content": " ".join(draw.choices(WORDS.split(), k=size))} for role, size in sizes.items()]
        for _ in range(count)
    )
    Path(path).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))


def in_peft(dtype, steps):
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    optimizer = torch.optim.Adam([x for x in model.train().parameters() if x.requires_grad], RATE, fused=True)
    chats = [json.loads(line)["messages"] for line in Path("chats.jsonl").read_text().splitlines()]
    ids = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"][:-1] for chat in chats])
    prompt = len(tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True)["input_ids"])
    assert ids.shape[1] == TOKENS, ids.shape
    model.save_pretrained("first")
    losses = []
    for step in range(int(steps)):
        if step == 1:
            start = time.perf_counter()
        batch = ids[step * BATCH % len(ids) :][:BATCH]
        logits = model(input_ids=batch[:, :-1], logits_to_keep=TOKENS - prompt, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), batch[:, prompt:].flatten())
        loss.backward(), optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    print(json.dumps({"examples_per_s": (int(steps) - 1) * BATCH / (time.perf_counter() - start), "losses": losses}))
    model.save_pretrained("tuned")


def write_billion(folder):
    """With SmolLM2's tokenizer and template."""
    import huggingface_hub
    import torch
    import transformers

    small = Path(huggingface_hub.hf_hub_download(MODEL, "config.json")).parent
    config = transformers.LlamaConfig(**json.loads((small / "config.json").read_text()) | BILLION)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def measured(command):
    """The seconds of a step and of the whole process, and its peak in MiB."""
    shutil.rmtree("tuned", ignore_errors=True)
    start, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    summary, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    return BATCH / summary["examples_per_s"], time.perf_counter() - start, usage.ru_maxrss / 1024


def compare_losses(script, steps):
    peer = subprocess.run([*script, "peer", "float32", str(steps)], capture_output=True, check=True).stdout
    flags = f"--lora {RANK} --steps {steps} --learning-rate {RATE} --out ours"
    subprocess.run(["tfl", "train", "first", "chats.jsonl", *flags.split()], capture_output=True, check=True)
    ours = [json.loads(line)["loss"] for line in Path("ours/training/metrics.jsonl").read_text().splitlines()]
    for name, losses in (("peft", json.loads(peer)["losses"]), ("tfl", ours)):
        print(f"{name:4}", *(f"{loss:.4f}" for loss in losses))


def has_bfloat16():
    info = Path("/proc/cpuinfo")
    return info.exists() and "bf16" in info.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--answer-share", type=float, default=0.2)
    parser.add_argument("--sides", default="tfl,float32" + ",bfloat16" * has_bfloat16())
    parser.add_argument("--losses", action="store_true")
    parser.add_argument("--billion", type=Path)
    arguments, script = parser.parse_args(), [sys.executable, Path(__file__).resolve()]
    print_devices()
    flags = f"chats.jsonl --lora {RANK} --steps {arguments.steps} --out tuned --json".split()
    sides = {f"peft, {dtype}": [*script, "peer", dtype, str(arguments.steps)] for dtype in arguments.sides.split(",")}
    if sides.pop("peft, tfl", None):
        sides["tfl"] = ["tfl", "train", f"hf:{MODEL}", *flags, *["--precision", "bfloat16"] * has_bfloat16()]
    if folder := arguments.billion:
        if not folder.exists():
            subprocess.run([*script, "billion", folder], check=True)
        sides = {"tfl, 4 bits": ["tfl", "train", str(folder.resolve()), *flags, "--quantize", "int4"]}
    with tempfile.TemporaryDirectory() as place:
        os.chdir(place)
        write_chats("chats.jsonl", BATCH if arguments.losses else 20 * BATCH, arguments.answer_share)
        if arguments.losses:
            return compare_losses(script, arguments.steps)
        rounds = [{name: measured(command) for name, command in sides.items()} for _ in range(arguments.rounds)]
    best = {name: [*map(min, *(one[name] for one in rounds), rounds[0][name])] for name in sides}
    peer = min((figures for name, figures in best.items() if name.startswith("peft")), default=None)
    print("| Side | A step, s | Whole, s | Peak, MiB | Speed | Memory |\n|---|--:|--:|--:|--:|--:|")
    for name, (step, whole, peak) in best.items():
        ratios = f"{peer[0] / step:.2f} | {peak / peer[2]:.2f}" if peer else "|"
        print(f"| {name} | {step:.2f} | {whole:.0f} | {peak:,.0f} | {ratios} |")


if __name__ == "__main__":
    {"peer": in_peft, "billion": write_billion}.get("".join(sys.argv[1:2]), lambda *_: main())(*sys.argv[2:])
