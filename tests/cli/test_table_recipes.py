"""Cells that one format, part or way in could read otherwise than another."""

import datetime
import io
import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from support.random_tables import TYPED_FORMATS, write_table
from tfl import api
from tfl.graphio import text
from tfl.graphio.data.tables import parts

pytestmark = pytest.mark.usefixtures("folder")
ECHO = """
nodes:
  x: placeholder(float64, [batch, n])
  loss: reduce_mean(x) * variable(zeros([], float64))
outputs: [x]
"""


def reader(settings, table=None):
    """A function that says which numbers a table becomes, for a model that was trained on `table` if there is one."""
    if table is None:
        Path("g.yaml").write_text(f"{ECHO}inputs: {{x: {{{settings}}}}}")
    else:
        Path("t.csv").write_text(table)
        Path("g.yaml").write_text(f"{ECHO}train: {{loss: loss, data: {{x: {{file: t.csv, {settings}}}}}}}")
        api.train("g.yaml", out="model", device="numpy")
    model = api.load("g.yaml" if table is None else "model", device="numpy")

    def read(new):
        if isinstance(new, str) and "\n" in new:
            Path("new.csv").write_text(new)
            new = "new.csv"
        return [row["x"] for row in model.predict(new)]

    return read


@pytest.fixture(params=["whole", "in parts"])
def any_parts(request, monkeypatch):
    if request.param == "in parts":
        monkeypatch.setattr(parts, "PART_CHARACTERS", 40)
        monkeypatch.setattr(parts, "PART_ROWS", 3)
        monkeypatch.setattr(text, "_PIECE", 20)


@pytest.mark.usefixtures("any_parts")
class TestOneFileHasOneReading:
    def test_a_late_cell_shows_what_the_point_means(self):
        read = reader("columns: [v]")
        assert read("v,w\n" + "2.500,abcdefgh\n" * 8 + '"7.000,25",a\n') == [[2500]] * 8 + [[7000.25]]

    def test_so_does_a_cell_of_a_column_that_is_blank_elsewhere(self):
        assert reader("columns: [v]")("v|w\n2.500|0,25\n" + "2.500|\n" * 30) == [[2500]] * 31

    def test_two_decimal_marks_are_refused(self):
        with pytest.raises(api.TflError, match="decimal mark"):
            reader("columns: [v]")("v|w\n" + "1.5|abc\n2,500|abc\n" * 2 + "1|abcdefgh\n" * 9 + "1,5|abc\n2,500|abc\n")

    def test_a_late_date_in_another_order_than_training_had_is_refused(self):
        read = reader("columns: [on], dates: [month]", "on,n\n20/01/2022,1\n")
        assert read("on,n\n" + "05/06/2022,1\n" * 8) == [[6]] * 8
        with pytest.raises(api.TflError, match="training had the day first"):
            read("on,n\n" + "05/06/2022,1\n" * 8 + "01/20/2022,1\n")

    @pytest.mark.parametrize("count", range(6, 10))
    def test_a_total_is_left_out_wherever_a_part_ends(self, count):
        with pytest.warns(Warning, match="as a total"):
            assert reader("columns: [v]")("k,v\n" + "abcdefgh,2\n" * count + f"Total,{2 * count}\n") == [[2]] * count

    @pytest.mark.parametrize("gap", ["", '""'])
    def test_an_empty_line_of_one_column_is_a_gap_if_there_is_a_fill(self, gap):
        assert reader("columns: [v], fill: 0")("v\n" + f"12345678\n{gap}\n7\n" * 5) == [[12345678], [0], [7]] * 5

    def test_the_gaps_that_pandas_writes_at_either_end_of_one_column(self):
        frame = pd.DataFrame({"v": [None, *range(1000, 1020), None]})
        assert reader("columns: [v], fill: 0")(frame.to_csv(index=False)) == frame.fillna(0).to_numpy().tolist()

    @pytest.mark.filterwarnings("error:left out")
    def test_a_row_of_nothing_but_gaps_gets_its_answer(self):
        assert reader("columns: [a, b], fill: 0")("a,b\n" + ",\n,\n1,200\n" * 9) == [[0, 0], [0, 0], [1, 200]] * 9

    @pytest.mark.filterwarnings("error:left out")
    def test_also_without_a_header(self):
        assert reader("fill: 0")("1.5,200\n,\n" * 20 + "3,4\n") == [[1.5, 200], [0, 0]] * 20 + [[3, 4]]

    def test_a_cell_of_very_many_lines_does_not_hide_the_separator(self):
        assert reader("columns: [v]")('"text","v"\n' + ('"' + "a; b; c\n" * 500 + '",1\n') * 2) == [[1], [1]]

    def test_a_key_that_only_late_records_have(self):
        write_table("new.jsonl", [{"a": 1}] * 5 + [{"b": 2, "a": 3}])
        assert reader("columns: [b, a], fill: 0")("new.jsonl") == [[0, 1]] * 5 + [[2, 3]]


@pytest.mark.parametrize("suffix", ["csv", *TYPED_FORMATS])
def test_columns_that_differ_only_in_case_and_marks_of_gaps(suffix):
    read = reader("columns: [PH, pH], missing: [-1], fill: median", "pH,PH\n1,10\n-1,20\n3,-1\n")
    other = "QH" if suffix == "parquet" else "PH"  # DuckDB cannot write such names.
    new = Path(write_table(f"new.{suffix}", [{"pH": -1, other: 0.5}, {"pH": 4.5, other: -1.0}]))
    new.write_bytes(new.read_bytes().replace(other.encode(), b"PH"))
    assert read(new) == [[0.5, 2], [15, 4.5]]


def test_a_table_that_lacks_a_column_of_training_is_refused_even_if_it_is_as_wide():
    read = reader("", "length,width\n1,2\n3,5\n")
    for new in ("serial,length\n7,1\n", [{"serial": 7, "length": 1}]):
        with pytest.raises(api.TflError, match="width"):
            read(new)


def test_a_number_finds_the_class_that_it_was_before_a_program_gave_it_a_type():
    table = "zip;size\n00420;1,5\n01067;2,0\n10115;2,25\n"
    read = reader("columns: [zip, size], classes: true, unseen: other", table)
    assert read(table) == read(pd.read_csv(io.StringIO(table), sep=";", decimal=",")) == [[1, 1], [2, 2], [3, 3]]
    records = [{"zip": "000420", "size": 9}, {"zip": 420.0, "size": None}, {"zip": "420", "size": 2}]
    with pytest.warns(UserWarning, match="seldom or never saw"):
        assert read(records) == [[0, 0], [1, 0], [1, 2]]


def test_a_text_finds_the_class_that_training_had_as_a_number():
    Path("g.yaml").write_text(ECHO + "train: {loss: loss, data: {x: {file: t.json, classes: true, fill: mean}}}")
    write_table("t.json", [{"zip": code, "size": 2.5, "new": True} for code in (7, 420, 420, np.nan)])
    api.train("g.yaml", out="model", device="numpy")
    model = api.load("model", device="numpy")
    assert model.classes["x"]["0"] == ["7", "420"]
    records = [{"zip": "00007", "size": "2,50", "new": "1"}, {"zip": None, "size": "2.50", "new": 1}]
    assert [row["x"] for row in model.predict(records)] == [[0, 0, 0], [1, 0, 0]]


def test_a_number_in_a_column_of_dates_is_a_date_or_is_refused():
    read = reader("columns: [on], dates: [month], date_format: '%Y%m%d'", "on,n\n20210315,1\n")
    assert read([{"on": 20220901.0}, {"on": 20221001}]) == [[9], [10]]
    with pytest.raises(api.TflError, match="among dates"):
        read([{"on": 1661990400000}])


def test_a_long_integer_keeps_its_digits_beside_whole_floats():
    Path("g.yaml").write_text("nodes: {x: 'placeholder(int64, [batch, 2])'}")
    found = api.load("g.yaml", device="numpy").predict([{"a": 2**60 + 1, "b": 1.0}, {"a": 2.0, "b": 3}])
    assert [row["x"] for row in found] == [[2**60 + 1, 1], [2, 3]]


def test_a_number_that_could_be_two_classes_is_neither():
    read = reader("columns: [code], classes: true", "code\n07\n007\n1\n")
    with pytest.raises(api.TflError, match="a class that training did not see"):
        read([{"code": 7}])


@pytest.mark.parametrize("unseen", ["", ", unseen: other"])
def test_nan_among_classes_is_a_gap(unseen):
    read, records = reader(f"columns: [k], fill: mean{unseen}", "k,n\naa,1\nbb,1\nbb,1\n"), [{"k": np.nan, "n": 1}]
    names = [write_table(f"new.{suffix}", records) for suffix in ("json", "parquet", "csv")]
    assert [read(new) for new in (records, *names)] == [read([{"k": "bb"}])] * 4


def test_a_parquet_file_that_names_its_time_zone_shows_that_clock():
    notes = json.dumps({"columns": [{"field_name": "at", "metadata": {"timezone": "Asia/Tokyo"}}]})
    query = "SELECT TIMESTAMPTZ '2022-06-30 20:00:00+00' AS at"
    duckdb.sql(f"COPY ({query}) TO 'new.parquet' (KV_METADATA {{pandas: '{notes}'}})")
    read, at = reader("columns: [at], dates: [month, hour]"), datetime.datetime.fromisoformat("2022-07-01T05:00+09:00")
    assert read("new.parquet") == read([{"at": at}]) == read(f"at\n{at}\n") == [[7, 5]]


def test_a_graph_that_fills_its_own_gaps_is_given_them():
    nodes = "nodes:\n  raw: placeholder(float32, [batch, 2])\n  x: where(is_nan(raw), [7.0, 8.0], raw)\n"
    Path("g.yaml").write_text(nodes)
    Path("new.csv").write_text("a,b\n1,\nNA,2\n")
    model = api.load("g.yaml", device="numpy")
    for new in ("new.csv", pd.read_csv("new.csv")):
        assert [row["x"] for row in model.predict(new)] == [[1, 8], [7, 2]]


def test_spaces_that_could_part_columns_or_thousands_are_refused():
    Path("new.txt").write_text("1 100 200\n2 300 400\n")
    with pytest.raises(api.TflError, match="columns or thousands"):
        reader("")("new.txt")


def test_a_class_is_known_by_its_letter_or_its_value(tfl):
    graph = """
    nodes:
      x: placeholder(int32, [batch, 2])
    classes: {x: {0: [other, F, M, c, C], 1: [other, '0.5', '1.5', '2']}}
    inputs: {x: {columns: [kind, size], unseen: other, classes: true}}"""
    Path("t.csv").write_text("kind;size\nm;0,5\nf;1,50\nC;2\nc;2,5\n")
    rows = tfl("predict", "g.yaml", "t.csv", "--fetch", "x", "--json", graph=graph).lines
    assert [row["x"] for row in rows] == [[2, 1], [1, 2], [4, 3], [3, 0]]
