"""Reads a request's instances. Each is a raw record, as `api`'s `predict` takes, or the model's tensors themselves."""

from __future__ import annotations

import base64
import binascii
from collections.abc import Mapping, Sequence
from typing import Any

from tfl.engine.graph.nodes import Ref
from tfl.engine.inference.dataset import Column, columns_of, dataset_of
from tfl.engine.inference.predictions import Prediction, Reading
from tfl.engine.program.dtypes import STRING
from tfl.engine.runtime.feeds import conform, declared_dtype
from tfl.graphio.data.sources import from_texts
from tfl.graphio.data.tables.headers import name_key
from tfl.graphio.data.uploads import UploadReader
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.syntax.classes import COLUMN_NAMES
from tfl.graphio.syntax.data_source import Source

REQUEST = "the request"
MOST_CHARACTERS = 2**20  # Of a request's texts. Tokenizing so many takes about a second.


def request_source(records: Sequence[Any]) -> Source:
    return Source(REQUEST, records=list(records))


def is_binary(value: object) -> bool:
    return isinstance(value, bytes) or (isinstance(value, dict) and value.keys() == {"b64"})


def _bytes_of(value: Any) -> bytes:
    """Both of base64's alphabets are taken, with line breaks too."""
    try:
        if isinstance(value, bytes):
            return value
        text = "".join(value["b64"].split()).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError, AttributeError):
        raise TflError("a b64 of the request is not base64", code="data") from None


def with_texts(value: Any) -> Any:
    """With each b64 as the text that it holds."""
    if is_binary(value):
        try:
            return _bytes_of(value).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise TflError("the model reads texts, and a b64 of the request is not UTF-8", code="data") from None
    if isinstance(value, dict):
        return {key: with_texts(item) for key, item in value.items()}
    return list(map(with_texts, value)) if isinstance(value, list) and not holds_numbers(value) else value


def holds_numbers(value: object) -> bool:
    """By its first element. Converting it finds any that are not."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float)


def require_short_texts(value: Any) -> None:
    def characters(part: Any) -> int:
        items = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        return len(part) if isinstance(part, str) else 0 if holds_numbers(part) else sum(map(characters, items))

    if characters(value) > MOST_CHARACTERS:
        message = f"the texts of the request have more than the limit of {MOST_CHARACTERS:,} characters"
        raise TflError(message, help="send fewer at a time", code="too-large")


def _bare_texts(records: Sequence[Any]) -> list[str] | None:
    """JSON can spell half of a surrogate pair."""
    are_texts = all(isinstance(record, str) for record in records)
    return [text.encode(errors="replace").decode() for text in records] if are_texts else None


class InstanceReader:
    def __init__(self, prediction: Prediction) -> None:
        self.prediction, graph, recipe = prediction, prediction.model.graph, prediction.model.recipe
        recipe.read_files()
        self.sources = {ref: source for ref in prediction.inputs if (source := recipe.settings(ref.name))}
        beside = [graph.require(name, "serve") for source in self.sources.values() for name in source.companions]
        self.inputs = {ref.name: ref for ref in (*prediction.inputs, *beside)}
        self.required = [node.name for node in graph.placeholders(prediction.refs, prediction.feeds)]
        self.columns = list(dict.fromkeys(name for source in self.sources.values() for name in source.names))
        self.takes_texts = any(source.is_tokenized for source in self.sources.values())
        self.takes_sounds = graph.document.task is not None and graph.document.task.name == "speech_to_text"
        kinds = {source.learnt.get("files") for source in self.sources.values()}
        self.file_kind = None  # Of a model that reads files.
        if self.takes_sounds or "sound" in kinds:
            self.file_kind = "sound"
        elif "picture" in kinds or any(source.preprocessor for source in self.sources.values()):
            self.file_kind = "picture"
        self._only_texts = prediction.only_texts(request_source([]))

    def read(self, instances: Sequence[Any], uploads: UploadReader) -> Reading:
        are_tensors = list(map(self._is_tensors, instances))
        if all(are_tensors):
            return self._of_tensors(instances)
        if any(are_tensors):
            raise TflError("some instances are tensors, and others are records", help="send one kind", code="data")
        records = [self._record(instance, uploads) for instance in instances]
        require_short_texts(records)
        if self._only_texts and not self.prediction.keep and (texts := _bare_texts(records)):
            ref, source, need = self._only_texts  # Finding them in a table would take longer than a small model does.
            values = from_texts(texts, source, need)
            return Reading(dataset_of(columns_of(self.prediction.model.graph, ref, source, values)), {}, {})
        place = self.prediction.as_records(request_source(records))
        (reading,) = self.prediction.read(place, uploads)
        self._require_keys(place.records, reading)
        return reading._replace(names={})  # They would be the uploads' paths.

    def _require_keys(self, records: Any, reading: Reading) -> None:
        """A table takes a key that only some records have as a gap in the others, which would be refused alone."""
        held = [set(map(name_key, keys)) for keys in dict.fromkeys(map(tuple, records))]
        if not (uneven := set.union(*held) - set.intersection(*held)):
            return
        classes, read = self.prediction.model.graph.document.classes, [*self.prediction.keep]
        for ref, column in reading.data.columns.items():
            read += column.source.names or classes.get(ref.name, {}).get(COLUMN_NAMES) or sorted(uneven)
        for name in read:
            # A list of numbers gives a column for each item.
            if key := next((key for key in (name_key(name), name_key(name.removesuffix("_0"))) if key in uneven), None):
                number = next(i for i, record in enumerate(records, 1) if key not in map(name_key, record))
                message = f"instance {number:,} has no column called {name}"
                raise TflError(message, help="for a gap, give it as null", code="data")

    def _is_tensors(self, instance: Any) -> bool:
        """A name that is both a placeholder's and a column's means the column, unless its value is a list."""
        if not isinstance(instance, dict) or is_binary(instance):
            return holds_numbers(instance) or (len(self.required) == 1 and self._is_string(self.required[0]))
        return bool(instance) and all(
            name in self.inputs
            and (self._is_string(name) or holds_numbers(value))
            and (name not in self.columns or isinstance(value, list))
            for name, value in instance.items()
        )

    def _is_string(self, name: str) -> bool:
        return declared_dtype(self.inputs[name]) == STRING

    def _of_tensors(self, instances: Sequence[Any]) -> Reading:
        if self.prediction.keep:
            raise TflError("the server keeps columns, and tensors have none", help="send records", code="data")
        named = [one if isinstance(one, dict) and not is_binary(one) else self._named(one) for one in instances]
        columns: dict[Ref, Column] = {}
        for name in dict.fromkeys([*self.required, *(name for instance in named for name in instance)]):
            if lacking := [number for number, instance in enumerate(named, 1) if name not in instance]:
                raise TflError(f"instance {lacking[0]:,} has no {name}", code="data")
            ref, values = self.inputs[name], with_texts([instance[name] for instance in named])
            columns |= columns_of(self.prediction.model.graph, ref, Source(REQUEST), conform(ref, values))
        return Reading(dataset_of(columns), {}, {})

    def _named(self, tensor: Any) -> dict[str, Any]:
        if len(self.required) != 1:
            message = f"the model takes {listed(self.required)}, so an instance of tensors must name each"
            raise TflError(message, code="data")
        return {self.required[0]: tensor}

    def _record(self, instance: Any, uploads: UploadReader) -> Any:
        if self.takes_texts:
            return with_texts(instance)
        if isinstance(instance, Mapping) and len(instance) == 1 and is_binary(*instance.values()):
            (instance,) = instance.values()
        cells = instance.values() if isinstance(instance, Mapping) else ()
        if self.file_kind and not any(map(is_binary, (instance, *cells))):
            message = f"the model reads {self.file_kind}s, and a request cannot name a file or hold bare base64"
            raise TflError(message, help=f'send each {self.file_kind} as {{"b64": "..."}}', code="data")
        if is_binary(instance) or isinstance(instance, str):
            instance = {self.columns[0] if len(self.columns) == 1 else "path": instance}
        if not isinstance(instance, Mapping):
            return instance
        return {
            name: uploads.add(_bytes_of(cell), self.takes_sounds) if is_binary(cell) else cell
            for name, cell in instance.items()
        }
