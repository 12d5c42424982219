"""Reads a source without a graph."""

from tfl.graphio.data.examples import Need, in_memory
from tfl.graphio.data.sources import Reader


def open_source(source, folder, as_text, classes):
    return in_memory(Reader(folder).open(source, Need(as_text, classes)))
