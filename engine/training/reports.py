"""The curves that a run leaves for people to look at."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tfl.graphio.curves import draw_curves

RECORD_KEYS = ("step", "epoch", "validation")  # A metric with one of these names is logged as metrics/NAME.


def curves_svg(records: Iterable[Mapping[str, Any]]) -> str:
    charts: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for line, values in (("training", record), ("validation", record.get("validation", {}))):
            for name, value in values.items():
                if name not in RECORD_KEYS:
                    charts[name][line].append((record["step"], float(value)))
    return draw_curves(charts)
