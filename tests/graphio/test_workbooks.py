"""What only a workbook can hold."""

from pathlib import Path

import openpyxl
import pytest

from support.sources import open_source
from tfl.graphio.data.sources import parse_source
from tfl.graphio.diagnostics import TflError


def read(rows, columns, merged=()):
    book = openpyxl.Workbook()
    book.active.append(["=1+1"])
    sheet = book.create_sheet("data")
    for row in rows:
        sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save("t.xlsx")
    return open_source(parse_source(f"{{file: t.xlsx, columns: {columns}, fill: -1}}", "test"), Path(), False, {})


def test_a_formula_that_was_never_computed_is_no_gap(folder):
    rows = [["a", "b"], [1, 2], [3, "=A3*2"], [4, "=A4*2"]]
    assert read(rows, "[a]").tolist() == [[1], [3], [4]]
    with pytest.raises(TflError, match=r"cell B3 of t\.xlsx is a formula"):
        read(rows, "[a, b]")


def test_a_cell_that_is_merged_downwards_counts_in_each_row(folder):
    rows = [["a", "b"], [1, 2], [None, 3], [None, 4]]
    assert read(rows, "[a, b]", ["A2:A3"]).tolist() == [[1, 2], [1, 3], [-1, 4]]
