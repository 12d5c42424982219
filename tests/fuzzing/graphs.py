"""Expressions and whole graph files, taken through checking and running."""

import ast
import functools
import io
import json
import re
import warnings

import numpy as np
import yaml

from fuzzing.cases import Case
from fuzzing.mutations import FLOATS, INTEGERS, PUNCTUATION, TEXTS, encoded, rearranged, slots, sometimes, spliced
from support import ROOT, placeholders
from support.op_table import ROWS
from tfl.engine.graph.scopes import shipped_blocks
from tfl.engine.ops.arguments import WORDS
from tfl.engine.ops.registry import OPS, public_ops
from tfl.graphio.syntax.data_source import SOURCE_KEYS
from tfl.graphio.syntax.document import TOP_LEVEL_KEYS
from tfl.graphio.syntax.train_section import TRAIN_KEYS

FIXTURES = ROOT / "tests/fixtures/version-1"
_ATOMS = [
    *map(repr, [*INTEGERS, *[0, 1, 2, 3, -1] * 3, *FLOATS, *TEXTS]),
    *(word for words in WORDS.values() for word in words),
    *("null", "true", "false", "pi", "...", "[]", "[[]]", "[0]", "[1, 0]", "[-1, 2]", "[1.5, 2]", "[null]", "[true]"),
    *("batch", "global_step()", "training()", "variable(1.0)", "zeros([0, 2])", "ones([2, 2])", "group()", "relu"),
    *("constant('s')", "placeholder(float32)", "placeholder(int32, [])", "placeholder(float32, [batch, null])"),
]
_FORMS = [
    *(f"($ {operator} $)" for operator in ["+", "-", "*", "/", "//", "%", "**", "@", "<", "==", "&", "|"]),
    *("-$", "~$", "[$]", "[$, $]", "($)[$]", "($)[$:$]", "($)[::$, ...]", "($)[None, $]", "($ if $ else $)"),
    *("[$ for i in $]", "[i for i in range($) if $]", "[j for i, j in $]", "shape($)[$]", "gradients($, $)"),
    *("cast($, $)", "identity($, after=[$])", "identity($, collections=[updates])", "assign($, $)", "variable($)"),
]
_KEYWORDS = ["after", "collections", "scope", "reuse", "seed", "axis", "dtype", "learning_rate"]
_KEYS = [*TOP_LEVEL_KEYS, *TRAIN_KEYS, *SOURCE_KEYS, *_KEYWORDS, "op", "inputs", "return", "a, b", "f(x, y=1)", "<<"]
_OTHER_COMMANDS = [
    *("show", "show -o g.dot", "place --devices numpy,numpy:1 -o out.yaml", "bench --device numpy --seconds 0"),
    *("optimize -o out.yaml", "optimize -o out.json", "convert -o out.json", "convert -o out.onnx"),
]


@functools.cache
def _signatures():
    ops = {op.name: list(op.named) for op in public_ops() if op.family != "Transfers"}
    return ops | {name: list(block.parameters) for name, block in shipped_blocks().blocks.items()}


def _made_up(rng, names, depth=2):
    def part(_=None):
        return _made_up(rng, names, depth - 1)

    if depth == 0 or sometimes(rng, 0.55):
        return rng.choice(names if names and sometimes(rng, 0.45) else _ATOMS)
    if sometimes(rng, 0.5):
        return re.sub(r"\$", part, rng.choice(_FORMS))
    function, parameters = rng.choice(list(_signatures().items()))
    return f"{function}({', '.join(part() for _ in parameters[: rng.randint(1, 4)])})"


def changed_expression(rng, text, names):
    """One part replaced or wrapped, or one call given another function or a further keyword."""
    try:
        with warnings.catch_warnings(action="ignore"):
            parts = [node for node in ast.walk(ast.parse(text, mode="eval")) if isinstance(node, ast.expr)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        parts = []
    if not parts or not text.isascii() or "\n" in text or sometimes(rng, 0.08):
        return spliced(rng, text, [*PUNCTUATION, *TEXTS, " if ", " for ", "lambda ", "0x", "1j", "f'{x}'", "**"])
    calls = [node for node in parts if isinstance(node, ast.Call)]
    node = rng.choice([node for node in parts if not any(node is call.func for call in calls)])
    old, new = text[node.col_offset : node.end_col_offset], _made_up(rng, names)
    if node in calls and sometimes(rng, 0.7):
        function, _, arguments = old.partition("(")
        keyword = rng.choice(_signatures().get(function, []) * 4 + _KEYWORDS)
        other = rng.choice(list(_signatures()))
        new = f"{other}({arguments}" if sometimes(rng, 0.4) else f"{old[:-1]}, {keyword}={new})"
    elif sometimes(rng, 0.25):
        new = re.sub(r"\$", lambda _: old if sometimes(rng, 0.6) else _made_up(rng, names, 0), rng.choice(_FORMS))
    return text[: node.col_offset] + new + text[node.end_col_offset :]


def expression_case(rng):
    row = rng.choice(ROWS)
    text, names = row.expression, list(row.inputs)
    if isinstance(listed := ast.parse(text, mode="eval").body, ast.List):
        text = ast.unparse(rng.choice(listed.elts))
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        text = changed_expression(rng, text, names)
    nodes = placeholders(row.inputs) | {"out": text}
    if names and sometimes(rng, 0.4):  # Checked first with a size, or a whole shape, that is not known yet.
        nodes["x"] = re.sub(*rng.choice([(r"\[\d+", "[batch"), (r"\d+\]", "null]"), (r", \[.*\]", "")]), nodes["x"])
    if names and sometimes(rng, 0.2):
        nodes["slope"] = "gradients(out, x)"
    feeds = io.BytesIO()
    np.savez(feeds, **{k: np.array(a.tolist(), str) if a.dtype.kind == "T" else a for k, a in row.inputs.items()})
    command = ["run", "g.json", "--device", "numpy", "--feed", "feeds.npz"]
    command += rng.choice([[], [], [], ["--training"], ["--no-optimize"], ["--check-numerics"]])
    if sometimes(rng, 0.05):
        command += rng.choice([["--set", f"out={text}"], ["--feed", f"x={_made_up(rng, [])}"]])
    elif sometimes(rng, 0.4):
        name, *flags = rng.choice(_OTHER_COMMANDS).split()
        command = [name, "g.json", *flags]
    return Case({"g.json": json.dumps({"nodes": nodes}).encode(), "feeds.npz": feeds.getvalue()}, command)


@functools.cache
def _documents():
    guide = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/format.md").read_text("utf-8"), re.DOTALL)
    kept = [path.read_text("utf-8") for path in sorted(FIXTURES.glob("*")) if path.suffix in (".yaml", ".json")]
    return [(text, yaml.safe_load(text)) for text in guide + kept]


@functools.cache
def _neighbours():
    return {name: (FIXTURES / name).read_bytes() for name in ("flowers.csv", "layers.yaml", "table.npz")}


def _changed_document(rng, data):
    places = list(slots(data))
    names = [key for _, key in places if isinstance(key, str) and key.isidentifier() and key not in _KEYS]
    expressions = [i for i, (parent, key) in enumerate(places) if isinstance(parent[key], str) and "(" in parent[key]]
    if not expressions or sometimes(rng, 0.5):
        return rearranged(rng, data, _KEYS + names, [*names * 3, *rng.sample(list(OPS), 8), *sorted(_neighbours())])
    data = json.loads(json.dumps(data))
    parent, key = list(slots(data))[rng.choice(expressions)]
    parent[key] = changed_expression(rng, parent[key], names)
    return data


def graph_case(rng):
    (text, data), name = rng.choice(_documents()), "g.yaml"
    if sometimes(rng, 0.85):
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            data = _changed_document(rng, data)
        name = rng.choice(["g.yaml", "g.json"])
        dump = functools.partial(yaml.safe_dump, sort_keys=False, default_flow_style=rng.choice([None, False]))
        text = json.dumps(data, indent=rng.choice([None, 1, "\t"])) if name == "g.json" else dump(data)
    else:
        for _ in range(rng.choice([1, 2, 4])):
            text = spliced(rng, text, PUNCTUATION)
    on_numpy = ["--device", "numpy"]
    commands = [["run", *on_numpy, "--steps", "2", "--save", "s.safetensors"], ["validate"], ["show", "-o", "g.dot"]]
    commands += [["compare", *on_numpy, "--device", "numpy:1"]]
    commands += [["validate", "--train"], ["train", *on_numpy, "--steps", "2"]] * 2 * ("train" in data)
    command, *flags = rng.choice(commands)
    return Case(_neighbours() | {name: encoded(rng, text)}, [command, name, *flags])
