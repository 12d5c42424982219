"""Pictures, sounds, records, dates and text: sound files that are then damaged, read with all kinds of keys."""

import functools
import io
import json
import struct
import tempfile
from pathlib import Path

from PIL import Image

from fuzzing.cases import Case
from fuzzing.mutations import INTEGERS, PUNCTUATION, TEXTS, damaged, encoded, rearranged, sometimes, spliced
from fuzzing.tables import reading_case

_PICTURE_MODES = {
    "png": ["RGB", "RGBA", "L", "LA", "P", "1", "I;16"],
    "jpeg": ["RGB", "L", "CMYK"],
    "bmp": ["RGB", "P"],
    "gif": ["P"],
    "webp": ["RGB", "RGBA"],
    "tiff": ["RGB", "F", "I", "CMYK"],
}
_ORIENTATION = 0x0112
_RECORDS = [{"a": 1.5, "kind": "cat", "when": "2024-02-01", "list": [1, 2], "words": "a good day"}] * 2 + [
    {"a": None, "kind": "dog", "when": "3/2/2024 10:30", "list": [3, 4], "words": "bad, so bad"}
]
_RECORD_KEYS = {
    "columns": [["a"], ["kind"], ["when"], ["list"], ["words"], ["words", "kind"], ["a", "kind"], [0], [9]],
    "fill": ["mean", "median", "previous", 0, "cat"],
    "unseen": ["other", "cat"],
    "classes": [True],
    "dates": [["year"], ["weekday", "days"]],
    "date_format": ["%Y-%m-%d", "%", "%d%d"],
    "vocabulary": [3, 50, 2**62],
    "window": [1, 2, 2**62],
    "stride": [1, 2**62],
}
_TOKENIZER = {
    "version": "1.0",
    "truncation": None,
    "padding": None,
    "added_tokens": [],
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": None,
    "decoder": None,
    "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "good": 2, "bad": 3}, "unk_token": "?"},
}


def _some(rng, options, share):
    return {key: rng.choice(values) for key, values in options.items() if sometimes(rng, share)}


def _perhaps_damaged(rng, data):
    return damaged(rng, data) if sometimes(rng, 0.5) else data


def _case(rng, files, source, dtype, shapes):
    """Feeds the source, trains on it, or predicts from it."""
    nodes = {"x": f"placeholder({dtype}, {rng.choice(shapes)})", "y": "cast(x, float32) * variable(1.0)"}
    train = {"loss": "loss", "data": {"x": source}}
    graph = {"nodes": nodes | {"loss": "reduce_mean(y)"}, "outputs": ["y"], "train": train}
    command = rng.choice(
        [
            ["run", "g.json", "--feed", f"x=@{json.dumps(source)}", *rng.choice([[], ["-o", "y.png"]])],
            ["train", "g.json", "--steps", "2"],
            ["predict", "g.json", json.dumps(source), *rng.choice([[], ["--keep", "*"], ["-o", "y.jsonl"]])],
        ]
    )
    return Case(files | {"g.json": json.dumps(graph).encode()}, [*command, "--device", "numpy"])


def _picture(rng, format):
    picture = Image.new(rng.choice(_PICTURE_MODES[format]), rng.choice([(1, 1), (5, 3), (3, 40)]))
    file, exif = io.BytesIO(), Image.Exif()
    exif[_ORIENTATION] = rng.randrange(10)
    picture.save(file, format, exif=exif.tobytes())
    return _perhaps_damaged(rng, file.getvalue())


def picture_case(rng):
    formats = rng.choices(list(_PICTURE_MODES), k=rng.choice([1, 2]))
    files = {f"all/{i}/p.{format}": _picture(rng, format) for i, format in enumerate(formats)}
    source = rng.choice([{"folder": "all"}, {"file": next(iter(files))}])
    source |= _some(rng, {"resize": ["crop", "pad"], "size": [[2, 3], [1, 2**40]]}, 0.2)
    shapes = ["[batch, 4, 4, 3]", "[batch, 1, 4, 6]", "[batch, 4, 4]", "[batch, null, 4, 4]", "[batch, null, null, 3]"]
    return _case(rng, files, source, rng.choice(["float32", "uint8"]), shapes)


def _sound(rng):
    def odd(usual):
        return rng.choice(INTEGERS) if sometimes(rng, 0.05) else usual

    (kind, bits), channels = rng.choice([(1, 8), (1, 16), (1, 24), (1, 32), (3, 32), (3, 64)]), rng.choice([1, 2])
    frame, rate = channels * bits // 8, odd(8000) % 2**32
    data = rng.randbytes(frame * rng.choice([0, 1, 50]))
    shorts = [odd(number) % 2**16 for number in (kind, channels, frame, bits)]
    form = struct.pack("<HHIIHH", *shorts[:2], rate, rate * frame % 2**32, *shorts[2:])
    body = b"WAVEfmt " + struct.pack("<I", 16) + form + b"data" + struct.pack("<I", odd(len(data)) % 2**32) + data
    return _perhaps_damaged(rng, b"RIFF" + struct.pack("<I", len(body)) + body)


def sound_case(rng):
    files = {f"all/{i}.wav": _sound(rng) for i in range(rng.choice([1, 2]))}
    source = rng.choice([{"folder": "all"}, {"file": "all/0.wav"}]) | _some(rng, {"rate": [1, 11025, 2**40]}, 0.3)
    return _case(rng, files, source, "float32", ["[batch, time]", "[batch, 20]", "[batch, 2, time]", "[time]"])


@functools.cache
def _parquet():
    import duckdb

    with tempfile.TemporaryDirectory() as folder:
        lines, table = Path(folder, "t.jsonl"), Path(folder, "t.parquet")
        lines.write_text("\n".join(map(json.dumps, _RECORDS)))
        duckdb.read_json(str(lines)).write_parquet(str(table))
        return table.read_bytes()


def record_case(rng):
    records = rearranged(rng, _RECORDS) if sometimes(rng, 0.5) else _RECORDS
    text = "\n".join(map(json.dumps, records))
    text = spliced(rng, text, PUNCTUATION) if sometimes(rng, 0.2) else text
    name, data = rng.choice([("t.jsonl", encoded(rng, text)), ("t.parquet", _perhaps_damaged(rng, _parquet()))])
    source = {"file": name, "columns": rng.choice(_RECORD_KEYS["columns"]), **_some(rng, _RECORD_KEYS, 0.1)}
    if sometimes(rng, 0.5):
        return reading_case(rng, name, data, source)
    return _case(rng, {name: data}, source, rng.choice(["float32", "int32"]), ["[batch]", "[batch, null]"])


def text_case(rng):
    text = spliced(rng, "a good day\nbad, so bad\n", [*TEXTS, *PUNCTUATION])
    tokenizer = json.dumps(rearranged(rng, _TOKENIZER) if sometimes(rng, 0.5) else _TOKENIZER).encode()
    files = {"all/t.txt": encoded(rng, text), "tokenizer.json": tokenizer}
    source = rng.choice([{"folder": "all"}, {"file": "all/t.txt"}])
    source |= rng.choice([{"tokenizer": "tokenizer.json"}] * 3 + [{"vocabulary": 5}])
    source |= _some(rng, {"max_length": [1, 2, 2**62], "window": [1, 3], "mask": ["x", "loss"]}, 0.15)
    return _case(rng, files, source, rng.choice(["int32", "int64", "uint8"]), ["[batch, n]", "[batch, 3]", "[n]"])
