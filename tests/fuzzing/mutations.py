"""Damage that knows nothing of a format, and damage to nested lists and mappings."""

import copy
import gzip

# Small or vast. Sizes in between would only make the work slow.
INTEGERS = [0, 1, 2, 3, 4, 7, 16, 17, -1, -2, -9, 255, 10**12, 2**32, 2**62, 2**63 - 1, 2**63, -(2**63), 2**64, 10**40]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.5, 1e-320, 1e39, 1e308, float("inf"), float("-inf"), float("nan")]
TEXTS = [
    "",
    " ",
    "x",
    "é",
    "😀",
    "\0",
    "\ud800",
    "a\nb",
    "a.b",
    "a/b",
    "x:1",
    "²",
    "٣",
    "-",
    "..",
    "*",
    "%s{0}",
    "9" * 5000,
]
VALUES = [*INTEGERS, *FLOATS, *TEXTS, None, True, False, [], [[]], [None], [1, [2]], ["x"], {}, {"x": 1}]
PUNCTUATION = [
    *"[](){},:;*&!|>'\"-.#%@`?\\=0 \t\n\r\x1a\x85\xa0\u2028\ufeff",
    ": ",
    "\n  ",
    "---\n",
    "<<: ",
    "&a ",
    "*a",
]
ENCODINGS = ["utf-8"] * 12 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "shift_jis"]


def sometimes(rng, share):
    return rng.random() < share


def spliced(rng, data, pieces):
    """Text or bytes with a stretch cut off, repeated or replaced."""
    at = rng.randrange(len(data) + 1)
    end = at + rng.choice([0, 0, 1, 1, 2, 4, 20])
    middle = rng.choice([data[:0], data[at:end] * rng.choice([2, 3, 120]), *[rng.choice(pieces)] * 4])
    return data[:at] if sometimes(rng, 0.05) else data[:at] + middle + data[end:]


def damaged(rng, data):
    """Bytes, most often overwritten in place and near an end, where the headers are."""
    for _ in range(rng.choice([1, 1, 2, 5])):
        piece = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\0", b"\xff" * 4, b"\xff" * 8, b"\x7f", b"9", b"-"])
        at = min(rng.randrange(rng.choice([12, 130, len(data) + 1])), len(data))
        at = len(data) - at if sometimes(rng, 0.3) else at
        data = spliced(rng, data, [piece]) if sometimes(rng, 0.3) else data[:at] + piece + data[at + len(piece) :]
    return data


def perhaps_zipped(rng, data):
    if not sometimes(rng, 0.15):
        return data
    data = gzip.compress(data, mtime=0)
    return damaged(rng, data) if sometimes(rng, 0.4) else data


def encoded(rng, text):
    return text.replace("\n", rng.choice(["\n"] * 8 + ["\r\n", "\r"])).encode(rng.choice(ENCODINGS), "replace")


def slots(value):
    """Each (container, key) inside nested lists and mappings."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def rearranged(rng, tree, keys=(), values=()):
    """A copy of `tree` with one value replaced, removed, renamed, wrapped or added."""
    tree = copy.deepcopy(tree)
    places = list(slots(tree))
    if not places:
        return tree
    (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
    value = copy.deepcopy(rng.choice([other[other_key], rng.choice(VALUES), rng.choice(values or VALUES)]))
    name = rng.choice([str(other_key), rng.choice(TEXTS), *[rng.choice(keys or TEXTS)] * 3])
    match rng.randrange(8), parent:
        case 0, _:
            del parent[key]
        case 1, _:
            parent[key] = [parent[key]]
        case 2, dict():
            parent[name] = parent.pop(key)
        case 3 | 4, dict():
            parent[name] = value
        case 3, list():
            parent.insert(key, value)
        case _:
            parent[key] = value
    return tree
