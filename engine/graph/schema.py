"""The JSON Schema of graph files."""

from __future__ import annotations

from typing import Any

from tfl.engine.graph.reference import entries
from tfl.engine.ops.optimizer_wrappers import Wrapping
from tfl.engine.ops.optimizers import OPTIMIZERS
from tfl.graphio.syntax.data_source import DATE_PARTS, RESIZINGS
from tfl.graphio.syntax.document import FORMAT_VERSION
from tfl.graphio.syntax.train_section import TRAINING_PRECISIONS

Schema = dict[str, Any]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _closed(required: list[str], **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _mapping_of(values: Schema, description: str) -> Schema:
    return {"type": "object", "additionalProperties": values, "description": description}


def _names(description: str) -> Schema:
    return {"type": ["array", "string", "null"], "items": {"type": ["string", "number"]}, "description": description}


def _count(description: str, least: int = 1) -> Schema:
    return {"type": "integer", "minimum": least, "description": description}


def _long_form() -> Schema:
    # A file's own blocks can be called too, so other names are allowed; the known ones are for completion.
    known = [{"const": name, "description": f"{e.usage}: {e.doc}"} for e in entries() for name in (e.name, *e.aliases)]
    properties = {
        "op": {"anyOf": [*known, {"type": "string"}]},
        "inputs": {"description": "The leading positional arguments. A string is a tensor's name."},
        "device": {"type": "string"},
        "after": _names("Nodes that must run first."),
        "collections": _names("Collections that the node joins."),
    }
    return {"type": "object", "required": ["op"], "properties": properties}


def _training() -> dict[str, Schema]:
    name = {"anyOf": [{"enum": list(OPTIMIZERS)}, {"type": "string", "pattern": "[A-Z]"}]}
    settings = {key: _ref("expression") for optimizer in OPTIMIZERS.values() for key in optimizer.defaults}
    settings |= {key: _ref("expression") for key in Wrapping._fields}
    phase = {
        "loss": {"type": "string", "description": "A scalar node."},
        "variables": _names("Names or * patterns to train."),
        "optimizer": {"anyOf": [name, _closed(["name"], name=name, **settings)]},
    }
    source = _closed(
        [],
        file={"type": "string"},
        folder={"type": "string", "description": "Of pictures, sounds or texts."},
        text={"type": "string", "description": "One text, in place of a file."},
        key={"type": "string"},
        columns=_names("A table's columns, by name or by number from 0."),
        header={"type": "boolean"},
        fill={"type": ["string", "number"], "description": "Stands in for blank cells and unseen classes."},
        decimal={"enum": [".", ","]},
        missing=_names("Further words that mark a gap."),
        encoding={"type": "string", "description": "Such as cp1251 or shift_jis."},
        separator={"type": "string", "minLength": 1, "maxLength": 1},
        quotes={"type": "boolean", "description": "Whether quotes enclose cells, or are ordinary text."},
        tidy={
            "type": "boolean",
            "description": "Whether titles, empty rows and totals are left out.",
        },
        window=_count("Cuts the source into windows of this length."),
        offset=_count("Where the first window starts.", 0),
        stride=_count("How far apart windows start. Default: their length."),
        classes={"type": "boolean", "description": "Whether columns of numbers are classes too."},
        skip_gaps={"type": "boolean", "description": "Whether training and eval leave out the rows that have one."},
        unseen={"type": "string", "description": "The name of class 0, which takes what training did not see."},
        min_count=_count("How often training must see a class or word for it to get a number."),
        dates={"type": ["array", "string"], "items": {"enum": list(DATE_PARTS)}, "description": "What a date becomes."},
        date_format={"type": "string", "description": "Such as %d/%m/%Y."},
        labels={"type": "boolean", "description": "Whether to give the sub-folders' names as classes."},
        size={"type": "array", "items": _count("Pixels."), "description": "The height and width of pictures."},
        resize={"enum": list(RESIZINGS)},
        rate=_count("The samples a second to which sound is converted."),
        preprocessor={"type": "string", "description": "A published model's preprocessor_config.json."},
        tokenizer={"type": "string", "description": "A tokenizer.json file."},
        vocabulary=_count("Learns a vocabulary of at most this many words.", 3),
        max_length=_count("Where texts are cut, in tokens."),
        mask={"type": "string", "description": "The placeholder that gets 1 for a token and 0 for padding."},
        types={"type": "string", "description": "The placeholder that gets the tokens' type ids."},
        targets={"type": "string", "description": "The placeholder that gets each next token that is to be learnt."},
        raw={"type": "boolean", "description": "Whether prompts and completions go without the chat template."},
        prompt={
            "type": "string",
            "description": "Names a published model's prompt, which goes before each text.",
        },
        pairs={"type": "boolean", "description": "Whether the model takes pairs of texts. Default: either."},
        overlap=_count("How many tokens the windows of a long context share."),
        first_position=_count("The first of the model's positions that a token can have."),
        learnt=_mapping_of({"type": "string"}, "What training settled. tfl writes this."),
    )
    train = _closed(
        [],
        **phase,
        phases={"type": "array", "items": _closed(["loss"], **phase), "description": "Run in order on each batch."},
        metrics=_names("Scalar nodes, averaged over examples."),
        freeze=_names("Scopes or patterns that are not trained."),
        summaries=_names("Nodes to log as histograms or images."),
        data=_ref("sources"),
        validation={"anyOf": [_ref("sources"), {"type": "number", "minimum": 0, "exclusiveMaximum": 1}]},
        batch_size=_count("Examples in a step."),
        epochs=_count("Passes over the data."),
        steps=_count("Steps to train for."),
        shuffle={"type": "boolean"},
        group_by_length={"type": "boolean"},
        drop_remainder={"type": "boolean"},
        precision={"enum": list(TRAINING_PRECISIONS)},
        early_stopping=_closed(
            [],
            monitor={"type": "string", "description": "The loss or a metric, on the validation data."},
            patience=_count("How many epochs may pass without a better figure.", 0),
            min_delta={"type": "number", "minimum": 0},
            mode={"enum": ["min", "max"]},
        ),
    )
    return {"train": train, "sources": _mapping_of({"anyOf": [{"type": "string"}, source]}, "Placeholder to source.")}


def graph_schema() -> Schema:
    top = _closed(
        [],
        nodes=_mapping_of(_ref("node"), "Name to definition, in any order."),
        outputs=_names("What run fetches. Default: every node that no other node uses."),
        blocks=_mapping_of(
            {**_mapping_of(_ref("node"), "A block's nodes."), "required": ["return"]}, "Reusable sub-graphs."
        ),
        include=_names("Other graph files whose blocks this one may call."),
        train=_ref("train"),
        inputs=_ref("sources"),
        classes=_mapping_of(
            {"anyOf": [_names("Classes."), _mapping_of(_names("Classes."), "By column.")]},
            "For each placeholder, the texts that its numbers stand for.",
        ),
        weights=_closed(
            [],
            file={"type": "string", "description": "What is restored by default."},
            prefix={"type": "string", "description": "A stored name may have it or lack it."},
            rename=_mapping_of({"type": "string"}, "From stored names to the variables' names."),
            tied=_mapping_of(_names("Stored names."), "The other names that a variable may be stored by."),
            unused=_names("Stored tensors that have no say in the results."),
            optional=_names("Variables that keep their initial values if they are not stored."),
        ),
        task={"type": "string", "description": "What predict makes of the outputs."},
        seed=_count("The seed of all randomness.", 0),
        version={"type": "integer", "minimum": 1, "maximum": FORMAT_VERSION},
        name={"type": "string"},
        description={"type": "string"},
    )
    definitions = {
        "expression": {"type": ["string", "number", "boolean", "null", "array"], "items": _ref("expression")},
        "node": {"anyOf": [_ref("expression"), _long_form()]},
        **_training(),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "tfl graph",
        **top,
        "$defs": definitions,
    }
