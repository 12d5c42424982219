"""A data source: where a placeholder's values come from, and how they are read."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tfl.graphio.diagnostics import Location, TflError, listed
from tfl.graphio.syntax import fields
from tfl.graphio.syntax.tree import Mapping, Scalar, Tree
from tfl.graphio.text import is_encoding

DATE_PARTS = ("year", "month", "day", "weekday", "day_of_year", "hour", "minute", "days")
LEARNT_FILLS = ("mean", "median", "previous")
RESIZINGS = ("stretch", "crop", "pad")
PLACE_KEYS = ("file", "folder", "text")  # They say where the data is. The others say how it is read.
_MEANINGS = (
    *(
        "skip_gaps",
        "fill",
        "missing",
        "classes",
        "unseen",
        "dates",
        "date_format",
        "resize",
        "size",
        "rate",
        "preprocessor",
    ),
    *("tokenizer", "vocabulary", "max_length", "mask", "types", "targets", "raw", "learnt"),
    *("prompt", "pairs", "overlap", "first_position"),
)
WIDTH = "width"  # In what a source has learnt, if its placeholder leaves that to the data.
_COLUMN_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")


@dataclass(frozen=True)
class Source:
    file: str = ""
    key: str | None = None
    folder: str | None = None
    text: str | None = None
    records: Any = field(default=None, compare=False)  # A table from Python or a request, which `file` then names.

    columns: tuple[str | int, ...] = ()  # Text in quotes stays text, even if it is digits.
    header: bool | None = None
    fill: str | None = None
    decimal: str | None = None
    missing: tuple[str, ...] | None = None
    encoding: str | None = None
    separator: str | None = None
    quotes: bool | None = None
    tidy: bool | None = None
    keeps_gaps: bool = False  # Whether a row of nothing but gaps is still a row. No file says it: `predict` does.
    skip_gaps: bool = False
    classes: bool = False
    unseen: str | None = None
    min_count: int = 1
    dates: tuple[str, ...] = ()
    date_format: str | None = None

    window: int | None = None
    offset: int = 0
    stride: int | None = None

    labels: bool = False
    size: tuple[int, ...] = ()
    resize: str | None = None
    rate: int | None = None
    preprocessor: str | None = None  # A published model's preprocessor_config.json.

    tokenizer: str | None = None
    vocabulary: int | None = None
    max_length: int | None = None
    is_prompt: bool = False  # A text that is to be continued gets no padding. No file says it.
    prefix: str = ""  # What the task puts before each text. No file says it.
    mask: str | None = None
    types: str | None = None
    targets: str | None = None  # The placeholder for the token after each, which a language model is to learn.
    raw: bool = False  # Prompts and completions are plain text, although the model has a chat template.
    prompt: str | None = None  # The name of one of the model's prompts.
    pairs: bool | None = None  # Whether the model takes pairs of texts. If it is not said, it takes either.
    overlap: int | None = None  # Tokens that the windows of a long context share, when a question is answered.
    first_position: int = 0  # Of the model's position embeddings, the first that a token can have.

    # What reading the training data settled, such as a column's mean. Readers add to it, and change nothing in it.
    learnt: dict[str, str] = field(default_factory=dict, compare=False)
    location: Location | None = None

    @property
    def names(self) -> list[str]:
        """The columns that only a header can name."""
        return [name for name in self.columns if isinstance(name, str) and not name.isdecimal()]

    @property
    def is_tokenized(self) -> bool:
        return bool(self.tokenizer or self.vocabulary)

    @property
    def has_model_tokenizer(self) -> bool:
        """Whether the tokenizer is that of a published model's folder, with all its settings."""
        return os.path.basename(self.tokenizer or "") == "tokenizer_config.json"

    @property
    def companions(self) -> dict[str, str]:
        """The further placeholders that it feeds, each with the key that names it."""
        return {name: key for key in ("mask", "types", "targets") if (name := getattr(self, key))}

    def date_parts(self, position: int) -> tuple[str, ...]:
        """What its column at that position becomes, if training found dates there."""
        return self.dates if f"date {position}" in self.learnt else ()

    def __str__(self) -> str:
        place = self.file or self.folder or "the text"
        return place if self.key is None else f"{place}:{self.key}"

    def given(self) -> dict[str, Any]:
        """The keys that a file would spell out, as plain data."""
        unset = vars(Source()) | {"location": self.location}
        values = {key: value for key, value in vars(self).items() if key != "records" and value != unset[key]}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    def settings(self) -> dict[str, Any]:
        """How it is read, without where it is."""
        return {key: value for key, value in self.given().items() if key not in PLACE_KEYS}

    def meanings(self) -> Source:
        """Only the settings that say what cells mean, whichever columns hold them and however the file is written."""
        return Source(**{key: getattr(self, key) for key in _MEANINGS})

    def without_meanings(self) -> Source:
        """Only where it is, and how the file is written."""
        blank = Source()
        return replace(self, **{key: getattr(blank, key) for key in _MEANINGS})

    def following(self, other: Source) -> Source:
        """With the settings of `other` wherever it has none of its own. The two share what is learnt."""
        own = {"key", *self.given()} | ({"tokenizer", "vocabulary"} if self.is_tokenized else set())
        taken = {key: getattr(other, key) for key in other.settings() if key not in own}
        learns_alike = all(
            getattr(self, key) in (None, getattr(other, key)) for key in ("tokenizer", "preprocessor", "fill")
        )
        taken["learnt"] = other.learnt if learns_alike else {}
        return replace(self, **taken)


def read_source(tree: Tree, follows_model: bool = False) -> Source:
    """One that `follows_model` may get its tokenizer and its dates from there."""
    if not isinstance(tree, Mapping):
        return Source(*split_key(fields.text(tree, "a data source")), location=tree.location)
    source = _read_keys(tree, SOURCE_KEYS, ("max_length", "date_format") if follows_model else ())
    if not source.file and source.folder is None and source.text is None:
        help = "write {file: table.csv, columns: [a]}, or {folder: pictures}"
        raise TflError("a data source needs a file", tree.location, help, "format")
    return source


def read_inputs(tree: Tree) -> dict[str, Source]:
    """The `inputs` section: how each placeholder's data is read, wherever it may come from."""
    keys = [key for key in SOURCE_KEYS if key not in PLACE_KEYS]
    return {name: _read_keys(entry, keys) for name, entry in fields.mapping(tree, "inputs").entries.items()}


def _read_keys(tree: Tree, keys: Sequence[str], unchecked: Sequence[str] = ()) -> Source:
    tree = fields.mapping(tree, "a data source", keys)
    entries = tree.entries
    for key, needs in _NEEDS.items():
        if key in entries and key not in unchecked and not entries.keys() & needs and set(needs) <= set(keys):
            message = f"{key} {_EFFECTS[needs]}, and there is no {listed(needs, 'or')}"
            raise TflError(message, tree.keys[key], f"add {listed(needs, 'or')}", "format")
    for one, other in (("tokenizer", "vocabulary"), ("text", "file"), ("text", "folder"), ("labels", "file")):
        if one in entries and other in entries:
            raise TflError(f"a data source has both {one} and {other}", tree.keys[other], "keep one of them", "format")
    file, entry = split_key(fields.text(entries["file"], "file")) if "file" in entries else ("", None)
    given = {name: read(entries[name], name) for name, read in _FIELDS.items() if name in entries}
    return Source(file, **{"key": entry, **given}, location=tree.location)


def _columns(tree: Tree, what: str) -> tuple[str | int, ...]:
    names = [reference.name for reference in fields.references(tree, what)]
    are_bare = [isinstance(item, Scalar) and not item.quoted for item in fields.items(tree)]
    return tuple(
        int(name) if is_bare and _COLUMN_NUMBER.fullmatch(name) else name
        for name, is_bare in zip(names, are_bare, strict=True)
    )


def _text_that(is_right: Callable[[str], bool], expected: str) -> Callable[[Tree, str], str]:
    def read(tree: Tree, what: str) -> str:
        if not is_right(text := fields.text(tree, what)):
            raise fields.wrong_value(tree, what, expected)
        return text

    return read


def _one_of(words: Sequence[str]) -> Callable[[Tree, str], str]:
    return _text_that(words.__contains__, listed(words, "or"))


def _positive(tree: Tree, what: str) -> int:
    return fields.integer(tree, what, 1)


def _size(tree: Tree, what: str) -> tuple[int, ...]:
    if len(sizes := fields.items(tree)) != 2:
        raise fields.wrong_value(tree, what, "[height, width]")
    return tuple(_positive(size, what) for size in sizes)


def _learnt(tree: Tree, what: str) -> dict[str, str]:
    return {key: fields.text(value, key) for key, value in fields.mapping(tree, what).entries.items()}


_FIELDS: dict[str, Callable[[Tree, str], Any]] = {
    **dict.fromkeys(("key", "folder", "text", "fill", "unseen", "date_format"), fields.text),
    **dict.fromkeys(("tokenizer", "preprocessor", "mask", "types", "targets", "prompt"), fields.text),
    **dict.fromkeys(("window", "stride", "min_count", "rate", "max_length", "overlap", "first_position"), _positive),
    **dict.fromkeys(("header", "quotes", "tidy", "classes", "labels", "pairs", "raw", "skip_gaps"), fields.boolean),
    "columns": _columns,
    "offset": lambda tree, what: fields.integer(tree, what, 0),
    "vocabulary": lambda tree, what: fields.integer(tree, what, 3),  # Two ids are for padding and unknown words.
    "decimal": _text_that(lambda text: text in (".", ","), "'.' or ','"),
    "missing": lambda tree, what: tuple(word.name for word in fields.references(tree, what)),
    "encoding": _text_that(is_encoding, "the name of an encoding, such as cp1251 or shift_jis"),
    "separator": _text_that(
        lambda text: text == "\t" or (len(text) == 1 and text.isprintable() and text not in '"\\'),
        'one character, such as ";" or "\\t"',
    ),
    "dates": lambda tree, what: tuple(_one_of(DATE_PARTS)(part, "a date's part") for part in fields.items(tree)),
    "resize": _one_of(RESIZINGS),
    "size": _size,
    "learnt": _learnt,
}
SOURCE_KEYS = ("file", *_FIELDS)
_TOKENS = ("tokenizer", "vocabulary")
# The keys that do nothing without one of some others.
_NEEDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("offset", "stride"), ("window",)),
    **dict.fromkeys(("mask", "types", "targets", "max_length"), _TOKENS),
    "labels": ("folder",),
    "date_format": ("dates",),
    "min_count": ("unseen", "vocabulary"),
}
_EFFECTS = {
    ("window",): "shifts windows",
    _TOKENS: "is for tokens",
    ("folder",): "names classes after sub-folders",
    ("dates",): "says how dates are written",
    ("unseen", "vocabulary"): "makes rare words count as unseen",
}


def split_key(text: str) -> tuple[str, str | None]:
    """Splits `FILE:KEY`, leaving alone the colons of drive letters and of keys such as `parts:1`."""
    match = re.fullmatch(r"(.+?\.(?:npz|safetensors|json|csv|tsv|xlsx)(?:\.gz)?):(.+)", text, re.IGNORECASE)
    return (match[1], match[2]) if match else (text, None)
