"""Reads YAML or JSON into a tree.

The tree is built from the parser's events, because the library's own composer follows YAML 1.1,
keeps the last of two equal keys, and overflows the stack on deep nesting.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml

from tfl.graphio.diagnostics import Location, SourceFile, TflError
from tfl.graphio.limits import MAX_NESTING, MAX_NODES
from tfl.graphio.syntax.quote_hints import quoting_help
from tfl.graphio.syntax.tree import Mapping, Scalar, Sequence, Tree

_WORDS: dict[str, bool | float | None] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **{sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")},
}
_JSON_WORDS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_INTEGER = re.compile(r"[-+]?[0-9]{1,400}")
_BASED_INTEGER = re.compile(r"0o[0-7]{1,400}|0x[0-9a-fA-F]{1,400}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_NO_BREAK_SPACE = re.compile(r"""("[^"\n]*"|'[^'\n]*')|\xa0""")
_CHARACTERS_A_NODE = 8  # What an alias repeats may be one long expression.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}


def read_tree(source: SourceFile) -> Tree | None:
    """The file's one document, or None if it is empty."""
    text = source.text
    is_json = source.path.lower().endswith(".json") or text.lstrip().startswith("{")
    text = _json_as_yaml(text) if is_json else text
    if "\xa0" in text:  # Web pages indent and space with it.
        text = _NO_BREAK_SPACE.sub(lambda match: match[1] or " ", text)
    builder = _TreeBuilder(source, {**_WORDS, **_JSON_WORDS} if is_json else _WORDS)
    try:
        if text.count(":") > MAX_NODES:
            _count_entries(source, text)
        for event in yaml.parse(text, Loader=_LOADER):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(source, error, "JSON" if is_json else "YAML") from None
    except UnicodeError:
        raise TflError(f"{source.path} is not valid Unicode", help="write it as UTF-8", code="encoding") from None
    except yaml.reader.ReaderError as error:
        before = text.encode()[: error.position].decode(errors="ignore")
        place = Location(source, before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1)
        raise TflError("this control character is not allowed", place, "remove it", "syntax") from None
    return builder.root


def _json_as_yaml(text: str) -> str:
    """Rewrites what JSON allows and the YAML 1.1 parser does not, keeping each line in its place."""
    text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text.replace("\t", " "))
    text = re.sub("[\x7f-\x9f\u2028\u2029]", lambda character: f"\\u{ord(character[0]):04x}", text)
    return re.sub(r'"( *\n\s*):', r'":\1 ', text)


def _count_entries(source: SourceFile, text: str) -> None:
    """Refuses too many nodes in a fraction of the time and memory that their tree would take."""
    counts = [0]  # Of the keys and values in each mapping that is open. A list's starts too low to reach the limit.
    starts = {yaml.MappingStartEvent: 0, yaml.SequenceStartEvent: -len(text)}
    events: Iterable[Any] = yaml.parse(text, Loader=_LOADER)
    for event in events:
        counts[-1] += 1
        if (kind := type(event)) in starts:
            counts.append(starts[kind])
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            counts.pop()
        elif counts[-1] > 2 * MAX_NODES:
            place = Location(source, event.start_mark.line + 1, event.start_mark.column + 1)
            raise TflError(f"the file has more than the limit of {MAX_NODES:,} nodes", place, code="limit")
        if len(counts) > MAX_NESTING + 1:
            return


def is_plain_text(text: str) -> bool:
    """Whether `text`, written without quotes, is read as text."""
    return text not in _WORDS and not _FLOAT.fullmatch(text) and not _BASED_INTEGER.fullmatch(text)


def _too_deep(location: Location) -> TflError:
    return TflError(f"nesting is deeper than the limit of {MAX_NESTING}", location, code="limit")


def _syntax_error(source: SourceFile, error: yaml.MarkedYAMLError, language: str) -> TflError:
    mark, opened = error.problem_mark, error.context_mark
    assert mark is not None
    problem = error.problem or "it cannot be read"
    unclosed = opened is not None and ("flow" in (error.context or "") or "quoted" in (error.context or ""))
    if opened and ((unclosed and not source.line(mark.line + 1).strip()) or "simple key" in (error.context or "")):
        mark = opened
    if "nesting depth" in problem:
        return _too_deep(Location(source, mark.line + 1, mark.column + 1))
    line = source.line(mark.line + 1)
    if "\t" in line[: len(line) - len(line.lstrip())]:
        help = "indent with spaces, not tabs"
    elif language == "JSON" and re.search(r"(^|\s)/[/*]", source.text):
        help = "JSON has no comments: remove them, or write the graph in YAML"
    elif "unknown escape" in problem or "hexdecimal" in problem:
        help = "between double quotes, write a backslash twice, or use / in a path"
    elif language == "YAML" and _follows_outputs(source, mark.line + 1):
        help = "a node belongs under `nodes:`, so move this line above `outputs:`"
    elif language == "YAML" and (quoted := quoting_help(line)):
        help = quoted
    elif opened and unclosed:
        bracket = source.line(opened.line + 1)[opened.column : opened.column + 1]
        help = f"check the commas after the {bracket} on line {opened.line + 1}, and that it is closed"
    else:
        help = "write each entry as `name: value`, indented as far as its neighbours"
    return TflError(f"invalid {language}: {problem}", Location(source, mark.line + 1, mark.column + 1), help, "syntax")


def _follows_outputs(source: SourceFile, number: int) -> bool:
    """Whether this line is an indented entry that was added to the end of a file whose last key is `outputs`."""
    keys = (line for line in map(source.line, range(number - 1, 0, -1)) if line[:1].isalpha())
    return bool(re.match(r" +[\w, ]+: ", source.line(number))) and next(keys, "").startswith("outputs:")


@dataclass(slots=True)
class _Open:
    """A list or mapping whose end has not come yet."""

    tree: Sequence | Mapping
    anchor: str | None
    flow: bool
    count_before: int
    key: Scalar | None = None
    merged: tuple[Mapping, ...] = ()
    height: int = 1


class _TreeBuilder:
    def __init__(self, source: SourceFile, words: dict[str, Any]) -> None:
        self.source = source
        self.words = words
        self.root: Tree | None = None
        self.open: list[_Open] = []
        self.anchors: dict[str, tuple[Tree, int, int]] = {}  # With how many values it holds, and how deep.
        self.count = 0
        self.count_from_aliases = 0

    def take(self, event: Any) -> None:
        kind = type(event)
        if kind is yaml.ScalarEvent:
            self.count += (weight := len(event.value) // _CHARACTERS_A_NODE)
            self._finish(self._scalar(event), event.anchor, self.count - weight, 0)
        elif kind is yaml.SequenceStartEvent or kind is yaml.MappingStartEvent:
            location = self._locate(event)
            self._check_tag(event, location)
            self._check_depth(1, location)
            tree = Sequence([], location) if kind is yaml.SequenceStartEvent else Mapping({}, {}, location)
            self.open.append(_Open(tree, event.anchor, bool(event.flow_style), self.count))
        elif kind is yaml.SequenceEndEvent or kind is yaml.MappingEndEvent:
            done = self.open.pop()
            if isinstance(done.tree, Mapping):
                _merge(done.tree, done.merged)
            self._finish(done.tree, done.anchor, done.count_before, done.height)
        elif kind is yaml.AliasEvent:
            self._alias(event)

    def _locate(self, event: Any) -> Location:
        start, end = event.start_mark, event.end_mark
        width = end.column - start.column if end.line == start.line else 0
        return Location(self.source, start.line + 1, start.column + 1, width)

    def _check_tag(self, event: Any, location: Location) -> None:
        if event.tag and event.tag not in _CORE_TAGS:
            help = "a graph file holds plain data only: remove the tag"
            raise TflError(f"the tag {event.tag} is not allowed", location, help, "syntax")

    def _check_depth(self, height: int, location: Location) -> None:
        if len(self.open) + height > MAX_NESTING:
            raise _too_deep(location)

    def _scalar(self, event: Any) -> Scalar:
        text, location = event.value, self._locate(event)
        self._check_tag(event, location)
        if event.style or (event.tag or "").endswith(":str"):
            return Scalar(text, text, location, quoted=True)
        if self.open and self.open[-1].flow and text.count("(") > text.count(")"):
            help = quoting_help(self.source.line(location.line)) or "close the bracket, and quote the expression"
            raise TflError(f"this expression stops short at {text}", location, help, "syntax")
        if text in self.words:
            return Scalar(self.words[text], text, location)
        if _INTEGER.fullmatch(text) and not (event.tag or "").endswith(":float"):
            return Scalar(int(text), text, location)
        if _BASED_INTEGER.fullmatch(text):
            return Scalar(int(text, 0), text, location)
        return Scalar(float(text) if _FLOAT.fullmatch(text) else text, text, location)

    def _alias(self, event: Any) -> None:
        location = self._locate(event)
        if event.anchor not in self.anchors:
            help = f"define &{event.anchor} before it is used, and not around the use"
            raise TflError(f"there is no anchor called {event.anchor}", location, help, "syntax")
        tree, size, height = self.anchors[event.anchor]
        self._check_depth(height, location)
        self.count_from_aliases += size
        if self.count_from_aliases > MAX_NODES:
            raise TflError(f"aliases expand to more than the limit of {MAX_NODES:,} nodes", location, code="limit")
        self.count += size - 1
        self._finish(tree, None, self.count, height)

    def _finish(self, tree: Tree, anchor: str | None, count_before: int, height: int) -> None:
        self.count += 1
        if anchor:
            self.anchors[anchor] = (tree, self.count - count_before, height)
        if not self.open:
            if self.root is not None and not (isinstance(tree, Scalar) and tree.value is None):
                raise TflError("the file holds a second document", tree.location, "remove the --- line", "syntax")
            self.root = self.root or tree
            return
        parent = self.open[-1]
        parent.height = max(parent.height, height + 1)
        if isinstance(parent.tree, Sequence):
            parent.tree.items.append(tree)
        elif parent.key is not None:
            self._add_entry(parent, parent.tree, parent.key, tree)
            parent.key = None
        elif isinstance(tree, Scalar):
            parent.key = tree
        else:
            help = quoting_help(self.source.line(tree.location.line))
            raise TflError("a key must be a name, not a list or mapping", tree.location, help, "syntax")

    def _add_entry(self, parent: _Open, mapping: Mapping, key: Scalar, value: Tree) -> None:
        if key.text == "<<" and not key.quoted:
            for item in value.items if isinstance(value, Sequence) else [value]:
                if not isinstance(item, Mapping):
                    raise TflError("<< merges mappings only", key.location, "write <<: *anchor", "syntax")
                parent.merged += (item,)
        elif key.text in mapping.entries:
            help = f"the first is at {mapping.keys[key.text]}; rename or remove one"
            raise TflError(f"the key {key.text} is repeated", key.location, help, "repeated-key", key.text)
        else:
            mapping.entries[key.text] = value
            mapping.keys[key.text] = key.location


def _merge(mapping: Mapping, others: tuple[Mapping, ...]) -> None:
    for other in others:
        for name, value in other.entries.items():
            mapping.entries.setdefault(name, value)
            mapping.keys.setdefault(name, other.keys[name])
