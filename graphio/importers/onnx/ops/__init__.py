"""The rules for ONNX's ops, a file for each family. Importing a file registers its rules."""

from tfl.graphio.importers.onnx.ops import (  # noqa: F401
    contributed,
    control,
    elementwise,
    indexing,
    loops,
    ml_features,
    ml_models,
    ml_trees,
    n_grams,
    networks,
    optimizers,
    quantization,
    random,
    recurrent,
    reductions,
    regions,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)
from tfl.graphio.importers.onnx.rules import RULES

__all__ = ["RULES"]
