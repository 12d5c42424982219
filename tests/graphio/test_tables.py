"""Tables that could be misread: each gives the right values, and says what it left out or assumed."""

import csv
import io
import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest

from support.sources import open_source
from tfl.graphio.data.sources import parse_source
from tfl.graphio.data.tables import text_grid
from tfl.graphio.diagnostics import TflError

pytestmark = pytest.mark.usefixtures("folder")


def read(text, options="", as_text=False, name="t.csv"):
    """The values, and the notices as one text."""
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    source = parse_source(f"{{file: {json.dumps(name)}, {options}}}", "test")
    with warnings.catch_warnings(record=True, action="always") as notices:
        values = open_source(source, Path(), as_text, {})
    return values.tolist(), "\n".join(str(notice.message) for notice in notices)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("id,title,genres\n1,Aa,Drama|Comedy\n2,Bb,Drama|War\n", "columns: [0]", [[1], [2]]),
        ("7,Aa,D|C\n2,Bb,D|W\n", "columns: [0]", [[7], [2]]),
        ("id,tags\n1,a;b;c\n2,d;e;f\n", "columns: [0]", [[1], [2]]),
        ("1,5;2,5\n3,5;4,5\n", "", [[1.5, 2.5], [3.5, 4.5]]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", "", [[1.5, 2.5], [3.5, 4.5]]),
        ("t\ty\nhello, you, there\t1\nok, a, b\t0\n", "columns: [1]", [[1], [0]]),
        ("1,,10,100\n2,,20,200\n", "columns: [2]", [[10], [20]]),
        ("a,b\n1,2,\n3,4,\n", "", [[1, 2], [3, 4]]),
        ("a,b\n1,2\n3,4,,,,,,\n5,6\n", "", [[1, 2], [3, 4], [5, 6]]),
        ('a,b\n"1",2\n3,4,,,,,,\n5,6\n', "", [[1, 2], [3, 4], [5, 6]]),
        ("\n\na,b\n1,2\n\n  \n3,4\n\n", "", [[1, 2], [3, 4]]),
        ("a,b\n1,\\N\n2,\\N\n4,50\n", "fill: 0", [[1, 0], [2, 0], [4, 50]]),
        ("label,0,1,2\n7,10,20,30\n8,11,21,31\n", "columns: [1, 2, 3]", [[10, 20, 30], [11, 21, 31]]),
        ("label,0,1,2\n7,10,20,30\n8,11,21,31\n", "columns: ['0', '1']", [[10, 20], [11, 21]]),
        ('t,y\n"a \\"b\\", c",1\n"d",2\n', "columns: [y]", [[1], [2]]),
        ('t,y\n"two\n\nlines",1\n"d, e",2\n', "columns: [y]", [[1], [2]]),
        ('y,t\n1,    "a, b"\n2,    "c"\n', "columns: [y]", [[1], [2]]),
        ("k\n1_0\n2_5\n1_0\n", "columns: [k]", [[0], [1], [0]]),
        ("x,y\n1,1e300\n2,inf\n3,4\n", "", [[1, 1e300], [2, np.inf], [3, 4]]),
        ("x,y\n1,2\n9007199254740993,4\n", "", [[1, 2], [9007199254740993, 4]]),
        ("a\n1\n\n3\n\n", "fill: 0", [[1], [0], [3]]),
        ("a,b\n1,-999\n3,4\n", "missing: [-999], fill: 0", [[1, 0], [3, 4]]),
        ("a,b\r\n1,2\r\n\x1a", "", [[1, 2]]),
        ("sep=§\na§b\n1§2\n", "", [[1, 2]]),
        ("a:b\n1:2\n", "separator: ':'", [[1, 2]]),
    ],
    ids=repr,
)
def test_tables_that_leave_no_doubt_are_read_in_silence(text, options, expected):
    assert read(text, options) == (expected, "")


# The table, its values, what the notice says, then a key that it names, and the values with that key.
NOTICES = [
    ("Title\na,b\n1,2\n3,4", "", [[1, 2], [3, 4]], "a title: row 1", "tidy: true", [[1, 2], [3, 4]]),
    ("a,b\n1,2\n,\n3,4\n", "fill: 0", [[1, 2], [3, 4]], "empty: row 3", "tidy: false", [[1, 2], [0, 0], [3, 4]]),
    ("a\n1\n\n3\n\n", "", [[1], [3]], "empty: row 3", "tidy: true", [[1], [3]]),
    ("a\n\n1\n\n3\n\n", "fill: 0", [[1], [3]], "rows 2 and 4", "tidy: false", [[0], [1], [0], [3]]),
    ("a,b\n1,2\na,b\n3,4\n", "columns: [a, b]", [[1, 2], [3, 4]], "header: row 3", "tidy: true", [[1, 2], [3, 4]]),
    ("k,x\na,1\nb,2\nSum,3\n", "columns: [x]", [[1], [2]], "mean: row 4", "tidy: false", [[1], [2], [3]]),
    ("k,s,x\nmax,2,9\nmin,2,7\nmean,2,4\n", "columns: [x]", [[9], [7], [4]], "row 4", "tidy: false", [[9], [7], [4]]),
    ("0,1,2\n0.5,1.5,2\n", "", [[0, 1, 2], [0.5, 1.5, 2]], "row 1", "header: true", [[0.5, 1.5, 2]]),
    ("0,1\n5,3\n7,7\n", "", [[0, 1], [5, 3], [7, 7]], "row 1", "header: true", [[5, 3], [7, 7]]),
    ("0\n0.5\n0.25\n", "", [[0], [0.5], [0.25]], "row 1", "header: true", [[0.5], [0.25]]),
    ("land,2019,2020\na,5,3\nb,1,8\n", "columns: [1]", [[2019], [5], [1]], "row 1", "header: true", [[5], [1]]),
    ("1,A/5,7.5\n2,175,8\n3,310,9\n", "columns: [2]", [[8], [9]], "the header", "header: false", [[7.5], [8], [9]]),
    ("1,ca. 2\n3,4.5\n5,6.5\n", "columns: [0]", [[3], [5]], "the header", "header: false", [[1], [3], [5]]),
    ("few,b\n3,a\n5,b\n", "columns: [1]", [[0], [1]], "the header", "header: false", [[1], [0], [1]]),
    ("kind\na\nb\na\n", "columns: [0]", [[2], [0], [1], [0]], "row 1", "header: true", [[0], [1], [0]]),
    ("1,,10\n2,,20\n", "", [[1, 10], [2, 20]], "empty: column 2", "columns: [0, 2]", [[1, 10], [2, 20]]),
    (",a\n0,5\n1,6\n", "", [[5], [6]], "row numbers: column 1", "columns: [0, 1]", [[0, 5], [1, 6]]),
    ("k,0,1\n7,5,6\n", "header: true, columns: [1]", [[6]], "so named", "", None),
    ('t\ty\n"a\t1\nb\t0\nc" d\t1\n', "columns: [y]", [[1], [0], [1]], "quote", "quotes: false", [[1], [0], [1]]),
    ('t\ty\n"a\t1\nb\t0\nc"\t2\n', "columns: [y]", [[2]], "quotes join", "quotes: false", [[1], [0], [2]]),
]


@pytest.mark.parametrize(("text", "options", "expected", "says", "key", "settled"), NOTICES, ids=repr)
def test_what_is_left_out_or_assumed_is_said_with_the_key_that_settles_it(text, options, expected, says, key, settled):
    values, notice = read(text, options)
    assert values == expected and says in notice
    if key:
        assert key.split()[0] in notice
        assert read(text, ", ".join(filter(None, [options, key]))) == (settled, "")


@pytest.mark.parametrize(
    ("text", "options", "says", "key", "settled"),
    [
        ("x\nnil\nnil\n5\n", "header: true, fill: 0", "numbers or classes", "missing: [nil]", [[0], [0], [5]]),
        ("x\nnil\nnil\n5\n", "header: true, fill: 0", "numbers or classes", "missing: []", [[1], [1], [0]]),
        ("a,b|c\nd,e|f\n", "header: true", "could be split", "separator: ','", [[0, 0]]),
        ("1 200\n3 400\n", "header: false", "columns or thousands", "separator: ' '", [[1, 200], [3, 400]]),
    ],
    ids=repr,
)
def test_what_could_mean_two_things_is_refused_with_the_key_that_settles_it(text, options, says, key, settled):
    with pytest.raises(TflError, match=says) as refusal:
        read(text, options)
    assert key.split()[0] in refusal.value.first.help
    assert read(text, f"{options}, {key}") == (settled, "")


def test_a_notice_is_printed_once_on_standard_error(tfl):
    Path("t.csv").write_text("Title\na,b\n1,2\n")
    nodes = {"a": "placeholder(float32)", "b": "placeholder(float32)"}
    feeds = [word for name in nodes for word in ("--feed", f"{name}=@{{file: t.csv, columns: [{name}]}}")]
    outcome = tfl("run", "g.yaml", "--json", *feeds, graph=json.dumps({"nodes": nodes}))
    assert json.loads(outcome.out) == {"a": [[1]], "b": [[2]]}
    assert outcome.err.count("warning: left out of t.csv, as a title: row 1") == 1


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"], ids=str
)
@pytest.mark.parametrize("word", ["É", "€", "größe", "Voë Légü", "a"])
def test_short_texts_in_each_listed_encoding(encoding, word):
    values, notice = read(f"k\n{word}\n".encode(encoding), "columns: [k]", as_text=True)
    assert values == [[word]] and ("encoding:" in notice) == (encoding == "cp1252" and word != "a")


def test_another_encoding_is_named_by_its_key():
    data = ("name\n" + "красный").encode("cp1251")
    assert read(data, "columns: [name], encoding: cp1251", as_text=True) == ([["красный"]], "")
    assert read('["赤"]'.encode("shift_jis"), "encoding: shift_jis", as_text=True, name="t.json") == (["赤"], "")
    for encoding, message in {"utf-8": "not in the encoding utf-8", "zlib": "name of an encoding"}.items():
        with pytest.raises(TflError, match=message):
            read(data, f"encoding: {encoding}")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_one_accent_at_the_end_of_a_long_table_decides_its_encoding(encoding):
    values, _ = read(("k\n" + ("a" * 999 + "\n") * 2500 + "é").encode(encoding), "columns: [k]", as_text=True)
    assert (len(values), values[-1]) == (2501, ["é"])


def test_a_named_encoding_counts_unless_the_whole_table_is_utf8():
    start, options = ("k\né\n" + ("a" * 999 + "\n") * 2500).encode(), "columns: [k], encoding: cp1252"
    for encoding, first in {"utf-8": "é", "cp1252": "Ã©"}.items():
        values, _ = read(start + "ü".encode(encoding), options, as_text=True)
        assert (values[0], values[-1]) == ([first], ["ü"])
    with pytest.raises(TflError, match="not in the encoding utf-8"):
        read(start + "ü".encode("cp1252"), "columns: [k]", as_text=True)


@pytest.mark.parametrize("separator", ",;\t")
def test_any_text_comes_back_as_the_csv_module_wrote_it(separator):
    rng, file = random.Random(0), io.StringIO()
    rows = [["<" + "".join(rng.choices('a  ,;"\n\n\\#é', k=rng.randrange(30))) + ">", "y"] for _ in range(500)]
    csv.writer(file, delimiter=separator).writerows([["a", "b"], *rows])
    assert read(file.getvalue(), "columns: [a, b]", as_text=True)[0] == rows


def test_errors_name_the_line_after_empty_lines_and_cells_of_several_lines():
    with pytest.raises(TflError, match="row 7, column y") as raised:
        read('t,y\n\n"a\n\nb",1\nc,2\nd,oops\ne,3\n', "columns: [y]")
    assert raised.value.first.location.source.line(7) == "d,oops"
    with pytest.raises(TflError, match="row 3 has 5 cells"):
        read("x,y\n1,2\n3,4,,,5\n6,7\n")


@pytest.mark.parametrize("quote", ["", '"'])
def test_what_only_late_rows_of_a_long_table_hold(quote):
    numbers = np.random.default_rng(0).integers(0, 10**6, (90_000, 2)).astype(float)
    lines = [f"{quote}{a:.0f}{quote},{b:.0f},{'ab'[i % 2]}" for i, (a, b) in enumerate(numbers.tolist())]
    lines[-3:] = ["0.5,NA,b", "", ",,", "x,y,k", "7,TRUE,c", "(2),,a"]
    expected = np.column_stack([numbers, np.arange(len(numbers)) % 2])
    expected[-3:] = [[0.5, -1, 1], [7, 1, 2], [-2, -1, 0]]
    values, notice = read("x,y,k\r\n" + "\r\n".join(lines), "fill: -1")
    assert np.array_equal(values, expected) and "empty: row 90001" in notice and "header: row 90002" in notice


@pytest.mark.parametrize("header", ["c{}", '"c{}"'])
def test_a_very_wide_table(header):
    numbers = np.random.default_rng(0).integers(0, 256, (2, 40_000)).tolist()
    lines = [map(header.format, range(40_000)), *(map(str, row) for row in numbers)]
    assert read("\n".join(map(",".join, lines))) == (numbers, "")


def test_any_file_name_will_do_and_no_copy_stays(folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := folder / "it's [a]*"))
    scratch.mkdir()
    assert read("a,b\n1,2\n", name="x [1]*'.csv")[0] == [[1, 2]]
    assert not list(scratch.iterdir())


def test_duckdb_fetches_no_extension():
    settings = "current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
    assert text_grid.connection().execute(f"SELECT {settings}").fetchall() == [(False, False)]


def test_a_table_that_is_copied_with_its_fence():
    assert read("```csv\na,b\n1,2\n3,4\n```\n") == ([[1, 2], [3, 4]], "")
