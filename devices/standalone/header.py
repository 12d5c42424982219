"""The header of a compiled model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tfl.devices.standalone.c_text import c_string, filled, identifier, identifiers, row, rows
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.program.ir import Tensor
from tfl.engine.tools.lone_step import LoneStep

Classes = Mapping[str, Mapping[str, Sequence[str]]]  # By placeholder and column.
_C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}


class Interface:
    """The names that a model's C code shows to its callers."""

    def __init__(self, stem: str, step: LoneStep) -> None:
        word = identifier(stem).lower()
        self.prefix = word if word[:1].isalpha() and word != "tfl" else f"model_{word}".rstrip("_")
        self.weights_file = f"{stem}.weights"
        self.inputs = {name: step.program.inputs[place] for name, place in step.inputs.items()}
        self.outputs = {name: step.program.outputs[place] for name, place in step.outputs.items()}

    @property
    def fields(self) -> dict[str, str]:
        """For the templates."""
        inputs, outputs = identifiers("in", self.inputs), identifiers("out", self.outputs)
        parameters = [f"{self.prefix}_session *session"]
        parameters += [f"const {_c_type(x)} *{name}" for name, x in zip(inputs, self.inputs.values(), strict=True)]
        parameters += [f"{_c_type(x)} *{name}" for name, x in zip(outputs, self.outputs.values(), strict=True)]
        return {
            "prefix": self.prefix,
            "PREFIX": self.prefix.upper(),
            "parameters": ", ".join(parameters),
            "input_names": ", ".join([*inputs, "NULL"]),
            "output_names": ", ".join([*outputs, "NULL"]),
        }

    def header(self, classes: Classes) -> str:
        """Each table ends in a row of zeros, since C has no empty array."""
        prefix, upper = self.prefix, self.prefix.upper()
        lists = [(name, *column) for name, columns in classes.items() for column in columns.items()]
        parts = [
            f"#define {upper}_WEIGHTS {c_string(self.weights_file)}",
            f"enum {{ {upper}_INPUTS = {len(self.inputs)}, {upper}_OUTPUTS = {len(self.outputs)}, "
            f"{upper}_CLASS_LISTS = {len(lists)} }};\n",
            *self._tensors("input", self.inputs),
            *self._tensors("output", self.outputs),
        ]
        described = []
        for i, (placeholder, column, names) in enumerate(lists):
            parts.append(rows(f"char *const {prefix}_classes_{i}", [*map(c_string, names), "NULL"]))
            described.append(row([c_string(placeholder), c_string(column), len(names), f"{prefix}_classes_{i}"]))
        parts.append(rows(f"{prefix}_class_list {prefix}_class_lists", [*described, "{NULL, NULL, 0, NULL}"]))
        return filled("interface.h", descriptions="\n".join(parts), **self.fields)

    def _tensors(self, role: str, tensors: Mapping[str, Tensor]) -> list[str]:
        shapes, described = [], []
        for i, (name, tensor) in enumerate(tensors.items()):
            shape = f"{self.prefix}_{role}_shape_{i}"
            shapes.append(f"static const int64_t {shape}[] = {row(tensor.shape or [0])};")
            described.append(
                row([c_string(name), c_string(dtype_name(tensor.dtype)), tensor.rank, shape, tensor.nbytes])
            )
        return [*shapes, rows(f"{self.prefix}_tensor {self.prefix}_{role}s", [*described, "{NULL, NULL, 0, NULL, 0}"])]


def _c_type(tensor: Tensor) -> str:
    name = dtype_name(tensor.dtype)
    return _C_TYPES.get(name, f"{name}_t")
