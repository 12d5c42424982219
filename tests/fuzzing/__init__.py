"""Seeded fuzzing of the readers. For longer: `PYTHONPATH=tests python -m fuzzing --minutes 10 [READER...]`."""

from fuzzing.binaries import checkpoint_case, idx_case
from fuzzing.graphs import expression_case, graph_case
from fuzzing.media import picture_case, record_case, sound_case, text_case
from fuzzing.models import onnx_case
from fuzzing.tables import table_case

READERS = {
    "expressions": expression_case,
    "graphs": graph_case,
    "idx": idx_case,
    "tables": table_case,
    "checkpoints": checkpoint_case,
    "pictures": picture_case,
    "sounds": sound_case,
    "records": record_case,
    "texts": text_case,
    "onnx": onnx_case,
}
