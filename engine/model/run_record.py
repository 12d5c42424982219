"""What a checkpoint records of the run that made it, so that a later command repeats it or says that it does not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfl.graphio.diagnostics import announce, listed
from tfl.graphio.syntax.document import Document

if TYPE_CHECKING:
    from tfl.graphio.data.checkpoints import Checkpoint

Record = dict[str, Any]


def run_record(document: Document, seed: int) -> Record:
    return {"set": dict(document.replaced), "seed": seed, "seed_was_given": seed != document.seed}


def record_of(checkpoint: Checkpoint | None) -> Record:
    """Empty for a plain file of tensors, and for a checkpoint that has no record."""
    return dict(checkpoint.state.get("run", {})) if checkpoint else {}


def apply_replacements(document: Document, record: Record) -> None:
    """Gives the document the run's `--set` values, except where this command has its own."""
    recorded, nodes = record.get("set", {}), {definition.names for definition in document.definitions}
    for name, text in document.replaced.items():
        if name not in recorded or recorded[name].split() != text.split():
            before = f"--set {name}={recorded[name]}" if name in recorded else f"no --set {name}"
            announce(f"the run had {before}, and this command has --set {name}={text}")
    for name in (name for name in recorded if name not in document.replaced):
        if (name,) in nodes:
            document.replace_node(name, recorded[name], document.run_folder)
            announce(f"using --set {name}={recorded[name]}, as the run did")
        else:
            announce(f"the run had --set {name}={recorded[name]}, and {document.source.path} has no such node")


def chosen_seed(document: Document, record: Record, given: int | None, is_resumed: bool) -> int | None:
    """The seed to use in place of the file's. A seed that was edited in the file counts, except in mid-run."""
    seed = record.get("seed")
    if given is None and seed != document.seed and (is_resumed or record.get("seed_was_given")):
        announce(f"using the seed {seed}, as the run did", f"for the file's own, pass --seed {document.seed}")
        return seed
    if seed != (now := document.seed if given is None else given):
        announce(f"the run had the seed {seed}, and this one has {now}")
    return given


def compare_training(before: Record, now: Mapping[str, Any]) -> None:
    """Says which of the optimizer, the batch size and the data differ, where both records have them."""
    if before and "quantize" in now and "quantize" not in before:
        announce(f"the run had no --quantize, and this one has {now['quantize']}")
    for key, label in (("optimizer", "the optimizer"), ("batch_size", "the batch size"), ("quantize", "--quantize")):
        if key in before and key in now and before[key] != now[key]:
            announce(f"the run had {label} {before[key]}, and this one has {now[key]}")
    data = before.get("data", {})
    if changed := [name for name, fingerprint in now["data"].items() if data.get(name, fingerprint) != fingerprint]:
        announce(f"the data for {listed(changed)} differs from what the run was trained on")
