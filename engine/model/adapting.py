"""Gives a graph the weights of a base model together with LoRA's changes, which lie in another file."""

from __future__ import annotations

import zlib

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref
from tfl.engine.program.dims import format_shape
from tfl.engine.program.dtypes import FLOAT32, Array
from tfl.engine.runtime.feeds import declared_shape
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.importers.published.adapters import LORA_A, LORA_B, Adapter, Change

LORA_VARIABLES = ("*.lora_a", "*.lora_b")


def adapter_weights(graph: Graph, adapter: Adapter) -> dict[str, Array]:
    """For all of LoRA's variables. Where the adapter has no change, or one of a lower rank, the rest is as LoRA
    begins: it adds 0, and can still learn."""
    layers = [name.removesuffix(LORA_A) for name in graph.variables if name.endswith(LORA_A)]
    changes, weights = _by_own_names(adapter, layers, graph), dict[str, Array]()
    for layer in layers:
        a, b = (
            np.zeros(declared_shape(Ref(graph.variables[layer + side])) or (), FLOAT32) for side in (LORA_A, LORA_B)
        )
        change = changes.get(layer, Change(a[:, :0], b[:0]))
        found, wanted = (len(change.a), change.b.shape[1]), (len(a), b.shape[1])
        if found != wanted:
            message = (
                f"{layer} is {format_shape(wanted)} in the base model, and {format_shape(found)} in {adapter.folder}"
            )
            raise TflError(message, help="name the model that the adapter was tuned on as its base", code="restore")
        if len(change.b) < len(b):
            a[:] = np.random.default_rng(zlib.crc32(layer.encode())).uniform(-1, 1, a.shape) / np.sqrt(len(a))
        a[:, : len(change.b)], b[: len(change.b)] = change
        weights |= {layer + LORA_A: a, layer + LORA_B: b}
    return weights


def _by_own_names(adapter: Adapter, layers: list[str], graph: Graph) -> dict[str, Change]:
    prefix = graph.document.weights.prefix if graph.document.weights else ""
    changes = {name if name in layers else prefix + name: change for name, change in adapter.changes.items()}
    if unknown := [name for name in adapter.changes if name not in layers and prefix + name not in layers]:
        message = f"{adapter.folder} changes {listed(unknown, most=3)}, and its base has no such linear layer to adapt"
        help = "check its base; if it adapts the output layer, merge it into that with peft"
        raise TflError(message, help=help, code="unsupported")
    return changes


def with_base(checkpoint: Checkpoint, graph: Graph, base: Checkpoint) -> Checkpoint:
    """A run's checkpoint that holds only what it trains, with the graph's other variables from the base model's."""
    assert graph.document.weights
    stored = graph.document.weights.stored_names(base.tensors, graph.variables)
    borrowed = {name: base.tensors[key] for name, key in stored.items() if name in graph.variables}
    return Checkpoint(borrowed | dict(checkpoint.tensors), checkpoint.state)
