"""Rules for constants, placeholders, variables and the optimizers that update them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.importers.formats import WEIGHTS
from tfl.graphio.importers.tensorflow.nodes import Unsupported
from tfl.graphio.importers.tensorflow.scope import MOST_WRITTEN_OUT, Op, Rule, listing, spelled


def _stored(op: Op, array: NDArray[Any]) -> str:
    key, tensors = op.node.name, op.scope.model.tensors
    while key in tensors or key == "__metadata__":
        key += "_"
    tensors[key] = array
    return f"load({WEIGHTS!r}, {key!r})"


def _constant(op: Op) -> str | dict[str, Any]:
    constant, model = op.attrs["value"], op.scope.model
    elements, shape, dtype = constant.elements(), list(constant.shape), constant.dtype
    is_whole = len(elements) == math.prod(shape)
    elements = elements.reshape(shape if is_whole else ())
    if not elements.size:
        return f"zeros({spelled(shape)}, {dtype})"
    if dtype == "string":
        return {"op": "constant", "value": elements.tolist(), "dtype": dtype, "shape": shape}
    if elements.size > MOST_WRITTEN_OUT or not np.isfinite(elements).all():
        text = _stored(op, elements)
        text = text if is_whole else f"broadcast_to({text}, {spelled(shape)})"
    else:
        short = elements.astype(str).astype(float) if dtype == "float32" else elements  # 0.1, not 0.10000000149.
        text = f"constant({spelled(short.tolist())}, {dtype}{'' if is_whole else f', {spelled(shape)}'})"
    return f"variable({text})" if op.node in model.trained else text


def _declared_shape(op: Op) -> str:
    """One placeholder's open first axis can be called `batch`. A name on several would claim that they are equal,
    as only those of a signature are taken to be."""

    def leads_openly(shape: Any) -> bool:
        return bool(shape) and shape[0] is None

    shape = op.attrs.get("shape")
    shapes = [node.attrs.get("shape") for node in op.scope.nodes.values() if node.op.startswith("Placeholder")]
    if shape and leads_openly(shape) and ("_batch" in op.attrs or sum(map(leads_openly, shapes)) == 1):
        return listing(["batch", *map(spelled, shape[1:])])
    return spelled(shape)


def _placeholder_with_default(op: Op) -> str:
    """Any tensor can be fed, but only one without a shape takes every shape that an open size allows."""
    shape = op.attrs.get("shape")
    return op.format(f"placeholder({{dtype}}, {spelled(None if None in (shape or ()) else shape)}, {{0}})")


def _variable(op: Op) -> str:
    op.after.clear()
    if "_saved" in op.attrs:
        return f"variable({_stored(op, op.attrs['_saved'])}{'' if op.attrs['_trainable'] else ', trainable=false'})"
    if initializer := op.scope.model.initializers.get(op.node.name):
        return f"variable({op.scope.spell(initializer.inputs[1])})"
    shape = op.attrs.get("shape")
    if shape is None or None in shape:
        raise Unsupported("with neither an initializer nor a shape")
    return op.format("variable(shape={shape}, dtype={dtype})")


def _assert(op: Op) -> str:
    texts = [
        " ".join(value.elements().tolist())
        for port in op.node.inputs[1:]
        if (value := op.scope.nodes[port.node].attrs.get("value")) and value.dtype == "string"
    ]
    return f"assert_that({op.input(0)}, {spelled(' '.join(texts) or 'the assertion does not hold')})"


_ADAGRAD = "apply_adagrad({0:variable}, {1:variable}, {2}, GRADIENT, {update_slots:true})"
# Each is the rule of two ops: Apply... for a reference, and ResourceApply... for a handle.
_OPTIMIZERS = {
    "GradientDescent": "assign_sub({0:variable}, {1} * {2})",
    "Momentum": "apply_momentum({0:variable}, {1:variable}, {2}, {3}, {4}, {use_nesterov:false})",
    "Adagrad": _ADAGRAD.replace("GRADIENT", "0, {3}"),
    "AdagradV2": _ADAGRAD.replace("GRADIENT", "{3}, {4}"),
    "RMSProp": "apply_rmsprop({0:variable}, {1:variable}, {2:variable}, {3}, {4}, {5}, {6}, {7})",
    "Adam": (
        "apply_adam({0:variable}, {1:variable}, {2:variable}, {3}, {4}, {5}, {6}, {7}, {8}, {9}, {use_nesterov:false})"
    ),
}

RULES: dict[str, Rule] = {
    "Const": _constant,
    "Placeholder": lambda op: f"placeholder({op.format('{dtype}')}, {_declared_shape(op)})",
    "PlaceholderWithDefault": _placeholder_with_default,
    **dict.fromkeys(("Variable", "VariableV2", "VarHandleOp"), _variable),
    "ReadVariableOp": "identity({0:variable})",
    "ResourceGather": "gather({0:variable}, {1}, batch_dims={batch_dims:0})",
    "VariableShape": "shape({0:variable}, {out_type:int32})",
    **dict.fromkeys(("IsVariableInitialized", "VarIsInitializedOp"), "constant(true)"),
    **dict.fromkeys(("Assign", "AssignVariableOp"), "assign({0:variable}, {1})"),
    **dict.fromkeys(("AssignAdd", "AssignAddVariableOp"), "assign_add({0:variable}, {1})"),
    **dict.fromkeys(("AssignSub", "AssignSubVariableOp"), "assign_sub({0:variable}, {1})"),
    **{kind + name: rule for name, rule in _OPTIMIZERS.items() for kind in ("Apply", "ResourceApply")},
    "NoOp": "group()",
    "Assert": _assert,
    "CheckNumerics": "check_numerics({0}, {message})",
}
