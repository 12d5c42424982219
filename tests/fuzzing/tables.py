"""CSV, TSV and JSON data, as feeds and as training data."""

import json

from fuzzing.cases import Case
from fuzzing.mutations import PUNCTUATION, TEXTS, damaged, encoded, perhaps_zipped, rearranged, sometimes, spliced

_TABLES = [
    [["a", "b", "kind"], ["1.5", "2", "cat"], ["-3", "4e2", "dog"], ["5", "0.25", "cat"], ["7", "8", "dog"]],
    [["1", "2"], ["3", "4"], ["5", "6"]],
    [["", "a"], ["0", "1,5"], ["1", "2,25"], ["2", "1.234,5"]],
    [["kind"], ["cat"], ["dog"], ["cat"]],
]
_CELLS = [
    *TEXTS,
    *("a", "b", "kind", "Cat", "NA", "nan", "-inf", "TRUE", "1,234", "1.234", "1 234", "12%", "$5", "(3)", "4-"),
    *("1e999", "-0", "9" * 19, "-" + "9" * 30, "1" + ",000" * 200, "2020-01-02", "=1+1", '="3"', '"', "# x", "Total"),
]
_OPTIONS = {
    "columns": [["a"], ["a", "b"], ["kind"], ["kind", "a"], [0], [1, 0], [9], ["²"], ["9" * 5000], []],
    "header": [True, False],
    "fill": [0, -1, 0.5, "cat", "nan", "1e999", "--1", "9" * 30, "²", "1,5"],
    "decimal": [".", ","],
    "window": [1, 2, 2**62],
}
_RARE_OPTIONS = {
    "tidy": [True, False],
    "quotes": [True, False],
    "separator": [",", ";", " ", "'", "§", "1"],
    "missing": [[], ["cat"], [2, "'"]],
    "encoding": ["utf-8", "utf-16", "latin-1", "idna", "unicode_escape", "hex"],
}


def reading_case(rng, name, data, source):
    """Feeds a source to a placeholder, or trains on it."""
    dtype = rng.choice(["float32", "float32", "float64", "float16", "int32", "uint8", "int64", "bool", "string"])
    shape = rng.choice(["", "", ", [batch]", ", [batch, 2]", ", [batch, null]", ", [null, null, null]", ", [3, 2]"])
    nodes = {"x": f"placeholder({dtype}{shape})", "loss": "reduce_mean(cast(x, float32) * variable(1.0))"}
    graph = {"nodes": nodes, "train": {"loss": "loss", "data": {"x": source}, "validation": {"x": source}}}
    feed = source if isinstance(source, str) else json.dumps(source)
    command = ["run", "g.json", "--device", "numpy", "--feed", f"x=@{feed}", "--fetch", "x"]
    command += rng.choice([[], ["--json"], ["--raw"], ["-o", "out.csv"], ["-o", "out.npz"], ["--batch-size", "2"]])
    if dtype == "string":
        nodes["loss"] = "variable(1.0) * 2"
    if sometimes(rng, 0.3):
        command = ["validate", "g.json", "--train"]
    return Case({name: perhaps_zipped(rng, data), "g.json": json.dumps(graph).encode()}, command)


def _cell(rng, value, delimiter):
    text = rng.choice(_CELLS) if sometimes(rng, 0.04) else str(value)
    return '"' + text.replace('"', '""') + '"' if delimiter in text or sometimes(rng, 0.05) else text


def table_case(rng):
    rows = rng.choice(_TABLES)
    rows = rows + rows[1:] * rng.choice([0] * 8 + [3, 110])
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        rows = rearranged(rng, rows, values=_CELLS)
    if sometimes(rng, 0.15):
        numbers = rearranged(rng, rng.choice([[[1, 2.5], [3, 4]], {"x": [1, 2]}, [{"a": 1, "b": 2}, {"a": 3, "b": 4}]]))
        name, text = "t.json", json.dumps(rng.choice([rows, numbers, numbers]))
    else:
        name, delimiter = rng.choice(["t.csv", "t.tsv", "t.txt"]), rng.choice(",,,;\t| ")
        rows = [row if isinstance(row, list) else [row] for row in rows]
        lines = [delimiter.join(_cell(rng, cell, delimiter) for cell in row) for row in rows[:9]]
        lines += [delimiter.join(map(str, row)) for row in rows[9:]]
        title = rng.choice([""] * 6 + [f"sep={rng.choice(PUNCTUATION)}\n", "A title\n\n", ",,\n", "# note\n"])
        text = title + "\n".join(lines) + rng.choice(["\n", "", "\n\n", "\nTotal,5\n"])
    for _ in range(rng.choice([0, 0, 1, 3])):
        text = spliced(rng, text, PUNCTUATION + _CELLS)
    data = damaged(rng, encoded(rng, text)) if sometimes(rng, 0.08) else encoded(rng, text)
    options = {key: rng.choice(values) for key, values in _OPTIONS.items() if sometimes(rng, 0.2)}
    options |= {key: rng.choice(values) for key, values in _RARE_OPTIONS.items() if sometimes(rng, 0.06)}
    return reading_case(rng, name, data, {"file": name, **options})
