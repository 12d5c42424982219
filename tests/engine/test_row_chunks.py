"""A large vocabulary's logits, a few rows at a time. The oracle is the same graph, run as it is written."""

import numpy as np
import pytest

from support import assert_close, session_of
from tfl.devices.numpy.device import Interpreter
from tfl.engine.program import row_chunks, row_groups
from tfl.engine.program.ir import Program, all_instrs
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.signature import WHOLE
from tfl.engine.runtime.session import by_name
from tfl.graphio.diagnostics import TflError

CLASSES = 101
NODES = {
    "h": "placeholder(float32, [batch, length, 7])",
    "label": "placeholder(int32, [batch, length])",
    "mask": "placeholder(float32, [batch, length])",
    "w": f"variable(random_normal([{CLASSES}, 7]))",
    "b": f"variable(random_normal([{CLASSES}]))",
    "logits": "matmul(h, w, transpose_b=true) + b",
    "each": "sparse_softmax_cross_entropy_with_logits(label, logits)",
    "slopes": "gradients(loss, [h, w, b])",
}
XENT = "sparse_softmax_cross_entropy_with_logits"
# With whether the masked rows are skipped.
LOSSES = {
    "plain": ("reduce_mean(each)", False),
    "masked": ("reduce_sum(each * mask) / reduce_sum(mask)", True),
    "chosen": ("reduce_mean(where(mask == 0, 0, each))", True),
    "shifted": (f"reduce_sum({XENT}(label[:, 1:], logits[:, :-1]) * mask[:, 1:])", True),
    "flat": (f"reduce_sum({XENT}(reshape(label, [-1]), reshape(logits, [-1, {CLASSES}])) * reshape(mask, [-1]))", True),
    "capped": (f"reduce_sum({XENT}(label, 3 * tanh(logits / 3)) * mask)", True),
    "trimmed": (f"reduce_sum({XENT}(label % 90, logits[:, :, :90]) * mask)", True),
    "smoothed": (
        f"reduce_sum(softmax_cross_entropy_with_logits(one_hot(label, {CLASSES}) * 0.9, logits) * mask)",
        True,
    ),
    "by example": ("reduce_sum(each * mask[:, :1])", True),
    "focal": ("reduce_sum(square(1 - exp(-each)) * each * mask)", True),
    "partly masked": ("reduce_sum(each * mask) + reduce_mean(square(logits))", False),
    "logarithm": ("reduce_sum(log(each) * mask)", False),
    "last": (f"reduce_sum({XENT}(label[:, 0], logits[:, -1]))", True),
    "accuracy": ("reduce_sum((each + cast(argmax(logits) == label, float32)) * mask)", True),
}


@pytest.fixture(autouse=True)
def a_small_vocabulary_counts_as_large(monkeypatch):
    for module in (row_groups, row_chunks):
        monkeypatch.setattr(module, "LEAST_CLASSES", 64)
    for name, value in {"_LEAST_BYTES": 1, "_CHUNK": 4, "_CHUNK_WITH_SUMS": 8}.items():
        monkeypatch.setattr(row_chunks, name, value)


def feeds_of(batch=3, length=13, share=0.4):
    random = np.random.default_rng(length)
    mask = random.random((batch, length)) < share
    mask[:, 0] = (np.arange(batch) == 0) & (share > 0)
    label = random.integers(0, CLASSES, (batch, length))
    return {"h": random.normal(size=(batch, length, 7)), "label": label, "mask": mask * random.random(mask.shape)}


def checked(loss, device, batches, fetches=("loss", "slopes"), **options):
    """Gives the Programs that ran."""
    plans = []
    ours = session_of(NODES | {"loss": loss}, device, on_compile=plans.append, **options)
    theirs = session_of(NODES | {"loss": loss}, optimize=False)
    for feeds in batches:
        actual, expected = ours.run(fetches, feeds), theirs.run(fetches, feeds)
        assert_close(list(actual.values()), list(expected.values()), 1e-4)
    return [plan.program for plan in plans]


def holds_all_logits(program, rows):
    return any(instr.output.size >= rows * CLASSES for instr in all_instrs(program))


@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_gradients_are_the_same(name):
    loss, skips = LOSSES[name]
    (program,) = checked(loss, "numpy", [feeds_of()])
    assert not holds_all_logits(program, 20)
    checked(loss, "numpy", [feeds_of(1, 33), feeds_of(share=0), feeds_of(2, 16, share=1)])
    checked(loss, "numpy", [feeds_of()], ["loss"])
    assert (rows_computed(loss) < 25) == skips


def rows_computed(loss):
    session = session_of(NODES | {"loss": loss})
    feeds = session.conformed(feeds_of())
    step = session.prepare([session.graph.names[name] for name in ("loss", "slopes")], feeds)
    loop = next(instr for instr in step.plan.program.instrs if instr.prim == "while")
    variables = [session.values()[slot.name] for slot in step.signature.read]
    arguments = step.signature.arguments(0, 0, WHOLE, by_name(feeds), variables)
    (turns,) = Interpreter(Program(step.plan.program.inputs, [loop.outputs[1]]), "numpy").run(arguments)
    return turns * 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu-schedule", marks=pytest.mark.slow)])
def test_one_compiled_step_takes_any_size(device):
    batches = [feeds_of(3, 13), feeds_of(2, 29, share=1), feeds_of(5, 9, share=0)]
    assert len(checked(LOSSES["shifted"][0], device, batches, opening=Opening.ALL)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("device", ["cpu", "gpu-schedule"])
def test_kernels_agree(name, device):
    checked(LOSSES[name][0], device, [feeds_of(), feeds_of(2, 29)], opening=Opening.ALL)
    checked(LOSSES[name][0], device, [feeds_of()])


@pytest.mark.parametrize(
    ("loss", "fetches"),
    [
        (LOSSES["masked"][0], ["each", "slopes"]),
        (LOSSES["masked"][0], ["logits", "slopes"]),
        ("sqrt(reduce_mean(each))", ["loss", "slopes"]),
        ("reduce_sum(each * cast(each > 3, float32))", ["loss", "slopes"]),
        ("reduce_sum(each * mask) + reduce_sum(softmax(logits, 1) * mask[:, :, None])", ["loss", "slopes"]),
    ],
)
def test_whatever_needs_every_row_gets_it(loss, fetches):
    checked(loss, "numpy", [feeds_of()], fetches)


def test_a_masked_row_still_shows_its_faults():
    feeds = feeds_of()
    feeds["mask"][1, 2], feeds["h"][1, 2, 3] = 0, np.nan
    checked(LOSSES["masked"][0], "numpy", [feeds])
    feeds["label"][1, 2] = CLASSES
    with pytest.raises(TflError, match="out of range"):
        session_of(NODES | {"loss": LOSSES["masked"][0]}).run(["loss"], feeds)
