"""Folders of published models, tiny and with seeded weights."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tfl.engine.graph.build import build_graph
from tfl.engine.graph.nodes import Ref
from tfl.engine.runtime.feeds import declared_shape
from tfl.graphio.models import read_document


def write_files(folder, files):
    """Each is text, a mapping of arrays for a .safetensors file, or what JSON can hold."""
    for name, contents in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(contents, path, {"format": "pt"})
        else:
            path.write_text(contents if isinstance(contents, str) else json.dumps(contents), "utf-8")


def random_tensor(name, shape, seed=0):
    """It depends only on its arguments. A norm's scale lies around 1."""
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).normal(0, 0.3, shape)
    return (values + (len(shape) == 1 and name.endswith("weight"))).astype(np.float32)


def write_model(folder, config, seed=0, files=None):
    """Gives the weights that it wrote: one for each variable of the architecture's graph."""
    write_files(folder, {"config.json": config, **(files or {})})
    variables = build_graph(read_document(folder)).variables
    weights = {name: random_tensor(name, declared_shape(Ref(node)), seed) for name, node in variables.items()}
    write_files(folder, {"model.safetensors": weights})
    return weights
