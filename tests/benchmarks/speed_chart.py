"""Draws the first table of docs/performance.md as docs/speed.svg, for the README. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[2] / "docs"
ROW = r"^\| ([^|]+) \| [\d.]+ M \| [\d.]+ \| (\w+)[^|]* \| [\d.]+ \| ([\d.]+) \|$"

rows = re.findall(ROW, (DOCS / "performance.md").read_text("utf-8"), re.MULTILINE)
pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tfl", "font.size": 8}
figure, sides = pyplot.subplots(1, 2, figsize=(8.5, 3.4), sharex=True, layout="constrained")
for side, part in zip(sides, (rows[:16], rows[16:]), strict=True):
    bars = side.barh([name for name, _, _ in part], [float(speed) for _, _, speed in part], color="#7aa6d6")
    side.bar_label(bars, [f"{speed} ({peer})" for _, peer, speed in part], padding=2)
    side.axvline(1, color="black", linewidth=0.8)
    side.set(xlim=(0, 4.4), ylim=(15.6, -0.6), xlabel="tfl's speed over the fastest peer's")
    side.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
