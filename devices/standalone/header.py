"""The header of a compiled model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tfl.devices.standalone.c_text import c_string, filled, identifier, identifiers, row, rows
from tfl.engine.program import open_sizes
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.program.ir import Tensor
from tfl.engine.program.open_sizes import dimension_in, is_open, text_of
from tfl.engine.tools.lone_step import LoneStep
from tfl.graphio.syntax.classes import COLUMN_NAMES

Classes = Mapping[str, Mapping[str, Sequence[str]]]  # By placeholder and column.
Columns = Mapping[str, Sequence[str]]  # The names of those that each placeholder takes from a table.
_C_TYPES = {"float16": "uint16_t", "bfloat16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}


class Interface:
    """The names that a model's C code shows to its callers."""

    def __init__(self, stem: str, step: LoneStep, others: Sequence[LoneStep]) -> None:
        """`others` are the steps for other sizes, apart from empty ones."""
        word = identifier(stem).lower()
        self.prefix = word if word[:1].isalpha() and word != "tfl" else f"model_{word}".rstrip("_")
        self.weights_file = f"{stem}.weights"
        self.inputs = {name: step.program.inputs[place] for name, place in step.inputs.items()}
        self.outputs = {
            name: _covering([one.program.outputs[one.outputs[name]] for one in (step, *others)])
            for name in step.outputs
        }
        # What users call each open dimension. One that has no name is called after its first axis.
        self.dimensions: dict[str, str] = {}
        for name, tensor in self.inputs.items():
            for axis, dimension in enumerate(map(dimension_in, tensor.shape)):
                if dimension:
                    self.dimensions.setdefault(dimension, dimension if dimension.isidentifier() else f"{name}_{axis}")

    def size_text(self, size: int) -> str:
        return re.sub(r"\?\d+\.\d+", lambda unnamed: self.dimensions[unnamed[0]], text_of(size))

    def shape_text(self, tensor: Tensor) -> str:
        return ", ".join(map(self.size_text, tensor.shape))

    @property
    def fields(self) -> dict[str, str]:
        """For the templates."""
        inputs, outputs = identifiers("in", self.inputs), identifiers("out", self.outputs)
        most, sizes = identifiers("most", self.dimensions.values()), identifiers("size", self.dimensions.values())
        opening = [f"{self.prefix}_session **session", "const char *weights", "int threads"]
        parameters = [f"{self.prefix}_session *session", *(f"int64_t {name}" for name in sizes)]
        parameters += [f"const {_c_type(x)} *{name}" for name, x in zip(inputs, self.inputs.values(), strict=True)]
        parameters += [f"{_c_type(x)} *{name}" for name, x in zip(outputs, self.outputs.values(), strict=True)]
        return {
            "prefix": self.prefix,
            "PREFIX": self.prefix.upper(),
            "open_parameters": ", ".join([*opening, *(f"int64_t {name}" for name in most)]),
            "run_parameters": ", ".join(parameters),
            "most_names": ", ".join([*most, "0"]),
            "size_names": ", ".join([*sizes, "0"]),
            "input_names": ", ".join([*inputs, "NULL"]),
            "output_names": ", ".join([*outputs, "NULL"]),
        }

    def header(self, classes: Classes, columns: Columns) -> str:
        """Each table ends in a row of zeros, since C has no empty array."""
        prefix, upper = self.prefix, self.prefix.upper()
        lists = [(name, *column) for name, columns in classes.items() for column in columns.items()]
        parts = [
            f"#define {upper}_WEIGHTS {c_string(self.weights_file)}",
            f"enum {{ {upper}_INPUTS = {len(self.inputs)}, {upper}_OUTPUTS = {len(self.outputs)}, "
            f"{upper}_DIMENSIONS = {len(self.dimensions)}, {upper}_CLASS_LISTS = {len(lists)} }};\n",
            rows(f"char *const {prefix}_dimensions", [*map(c_string, self.dimensions.values()), "NULL"]),
            *self._tensors("input", self.inputs, 0),
            *self._tensors("output", self.outputs, sum(tensor.rank for tensor in self.inputs.values())),
        ]
        parts += self._lists("classes", "class_lists", lists)
        named = [(name, COLUMN_NAMES, columns[name]) for name in self.inputs if columns.get(name)]
        parts += self._lists("columns", "input_columns", named)
        return filled("interface.h", descriptions="\n".join(parts), **self.fields)

    def _lists(self, each: str, table: str, lists: Sequence[tuple[str, str, Sequence[str]]]) -> list[str]:
        prefix, parts, described = self.prefix, [], []
        for i, (placeholder, column, names) in enumerate(lists):
            parts.append(rows(f"char *const {prefix}_{each}_{i}", [*map(c_string, names), "NULL"]))
            described.append(row([c_string(placeholder), c_string(column), len(names), f"{prefix}_{each}_{i}"]))
        return [*parts, rows(f"{prefix}_class_list {prefix}_{table}", [*described, "{NULL, NULL, 0, NULL}"])]

    def _tensors(self, role: str, tensors: Mapping[str, Tensor], first_axis: int) -> list[str]:
        shapes, described = [], []
        for i, (name, tensor) in enumerate(tensors.items()):
            shape, texts = f"{self.prefix}_{role}_shape_{i}", (name, dtype_name(tensor.dtype), self.shape_text(tensor))
            shapes.append(f"static const int64_t {shape}[] = {row(map(self._axis, tensor.shape or [0]))};")
            described.append(row([*map(c_string, texts), tensor.rank, shape, tensor.dtype.itemsize, first_axis]))
            first_axis += tensor.rank
        described.append("{NULL, NULL, NULL, 0, NULL, 0, 0}")
        return [*shapes, rows(f"{self.prefix}_tensor {self.prefix}_{role}s", described)]

    def _axis(self, size: int) -> int | str:
        if (dimension := dimension_in(size)) in self.dimensions:
            return -1 - list(self.dimensions).index(dimension)
        return f"{self.prefix.upper()}_FOLLOWS_FROM_DIMENSIONS" if is_open(size) else size


def _covering(tensors: Sequence[Tensor]) -> Tensor:
    """An axis on which they differ gets an open size that is only a text, such as `64 or time`."""
    shape = []
    for sizes in zip(*(tensor.shape for tensor in tensors), strict=True):
        texts = dict.fromkeys(map(text_of, sizes))
        shape.append(open_sizes.dimension(" or ".join(texts)) if len(texts) > 1 else sizes[0])
    return Tensor(tensors[0].dtype, tuple(shape))


def _c_type(tensor: Tensor) -> str:
    name = dtype_name(tensor.dtype)
    return _C_TYPES.get(name, f"{name}_t")
