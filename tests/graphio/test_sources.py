import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from support.sources import open_source
from tfl.graphio.data.sources import parse_source
from tfl.graphio.diagnostics import TflError

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore::tfl.graphio.diagnostics.Notice")]
VALUES = np.arange(6, dtype=np.int16).reshape(3, 2)
IDX = b"\0\0\x0b\x02" + struct.pack(">II", 3, 2) + VALUES.astype(">i2").tobytes()
CLEAN = "petal length,width,kind\n1.5,2000,b\n-0.25,3,a\n4,1e-2,b\n"


def read(source, classes=None):
    return open_source(parse_source(source, "test"), Path(), False, {} if classes is None else classes).tolist()


def read_text(text, options="", classes=None):
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(f"{{file: t.csv, {options}}}", classes)


def test_every_format_gives_the_same_values():
    np.save("a.npy", np.asfortranarray(VALUES))
    np.savez("a.npz", other=[1], v=VALUES)
    np.savez_compressed("one.npz", v=VALUES)
    safetensors.numpy.save_file({"v": VALUES}, "a.safetensors")
    Path("a-idx").write_bytes(IDX)
    Path("a.json").write_text(json.dumps(VALUES.tolist()))
    Path("b.json").write_text(json.dumps({"v": VALUES.tolist()}))
    Path("a.tsv").write_text("0\t1\n2\t3\n4\t5")
    for name in ("a-idx", "a.npy", "a.tsv"):
        Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    for source in [
        "a.npy",
        "a.npz:v",
        "one.npz",
        "a.safetensors:v",
        "a-idx",
        "a.json",
        "b.json:v",
        "a.tsv",
        "a-idx.gz",
        "a.npy.gz",
        "a.tsv.gz",
    ]:
        assert read(source) == VALUES.tolist(), source


def test_bfloat16_is_widened():
    header = json.dumps({"v": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<HH", 0x3FC0, 0xC000))
    assert read("a.safetensors") == [1.5, -2]


def test_windows_of_a_text():
    Path("book.txt").write_text("abcdefg")
    assert read("{file: book.txt, window: 3, offset: 1}") == [list(b"bcd"), list(b"efg")]


def test_damaged_and_unsafe_files_are_refused():
    np.save("pickled.npy", np.array([{}], object))
    np.save("short.npy", np.zeros(100))
    Path("short.npy").write_bytes(Path("short.npy").read_bytes()[:-1])
    Path("lying-idx").write_bytes(IDX[:4] + struct.pack(">II", 2**31, 2**31) + IDX[12:])
    Path("cut.gz").write_bytes(gzip.compress(IDX)[:-9])
    Path("text.npz").write_text("1,2")
    for source, message in {
        "pickled.npy": "pickled",
        "short.npy": "promises",
        "lying-idx": "promises",
        "cut.gz": "damaged",
        "text.npz": "not a .npz",
    }.items():
        with pytest.raises(TflError, match=message):
            read(source)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ",").replace("2000", "2.000,0"),
        CLEAN.replace("2000", '"2,000.0"').replace("-0", "\u22120"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",", " , "),
        "Flowers, measured in May\n\n" + CLEAN,
        "Flowers,,\nExported,today,\n,,\n" + CLEAN,
        "# notes\n" + CLEAN,
        CLEAN.replace("3,a", "\uff13,\uff41"),
        CLEAN.replace("petal length,width", " Petal_Length ,WIDTH"),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
        ",petal length,width,kind\n0,1.5,2000,b\n1,-0.25,3,a\n2,4,1e-2,b\n",
        '"","petal length","width","kind"\n"7",1.5,2000,"b"\n"2",-0.25,3,"a"\n"5",4,1e-2,"b"\n',
        "# " + CLEAN,
        CLEAN.replace("-0.25", "(0.25)"),
        CLEAN.replace("-0.25", "0.25-"),
        CLEAN.replace("petal length", "petal\xa0length").replace("3,a", '="3",\x1b[31ma\x1b[0m'),
        CLEAN.replace("\n4,", "\npetal length,width,kind\n4,"),
        CLEAN + "Total,2003.01,\n",
    ],
    ids=repr,
)
def test_tables_as_people_save_them(text):
    expected = [[1.5, 2000, 1], [-0.25, 3, 0], [4, 0.01, 1]]
    assert read_text(text, "columns: [petal length, width, kind]") == expected
    assert read_text(text) == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1,2\n3,4", "", [[1, 2], [3, 4]]),
        ("1,2\n3,4", "header: true", [[3, 4]]),
        ("1,a\n3,b", "columns: [1]", [[0], [1]]),
        ("x\n1\n2", "", [[1], [2]]),
        ("x\n1,5\n2,5", "columns: [x]", [[1.5], [2.5]]),
        ("x,y\n1,\nNA,4", "fill: -1", [[1, -1], [-1, 4]]),
        ('x,y\n1.234,"0,5"\n', "", [[1234, 0.5]]),
        ("x\nTRUE\nfalse", "", [[1], [0]]),
        ("x;y\n1.234;2\n", "decimal: '.'", [[1.234, 2]]),
        ("id\n9007199254740993", "", [[9007199254740993]]),
        ("id\n18446744073709551615\n1", "", [[2**64 - 1], [1]]),
        ("# x y\n1.0e+00  2.5\n3 4\n", "columns: [y]", [[2.5], [4]]),
        ("1 200\n3 400\n", "separator: ';'", [[1200], [3400]]),
        ("x\n#DIV/0!\n#REF!\n1", "fill: 0, header: true", [[0], [0], [1]]),
        ("k,x\na,1\nb,2\nMean,1.5", "columns: [x]", [[1], [2]]),
        ("k,x\na,1\nb,2\nmean,7", "columns: [x]", [[1], [2], [7]]),
        ("k\n1st\n2nd\n1st", "columns: [k]", [[0], [1], [0]]),
    ],
)
def test_headers_and_cells(text, options, expected):
    assert read_text(text, options) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,\n3,4", "", "row 2, column y of t.csv is blank"),
        (",2\n3,4\n5,6", "", "row 1, column 1 of t.csv is blank"),
        ("x,y\n1,2\n3,oops\n5,6\n7,8", "", "row 3, column y of t.csv holds 'oops'"),
        ("x,y\n1,2\n3,4,5\n6,7", "", "row 3 has 3 cells"),
        ('x,y\n"1,234",2\n', "", "thousands or a fraction"),
        ("x;y\n1,5;2\n2.5;3", "", "decimal mark"),
        ("x,y\n5%,2\n7%,3", "", "no plain number"),
        ("x,y\n1,cat\n2,Cat", "", "other rows hold 'cat'"),
        ("x,y\n1,cat\n2,cat.", "", "other rows hold 'cat'"),
        ("kind\na\nb\na", "", "header or data"),
        (CLEAN, "columns: [widht]", "no column called widht"),
        ("x,y\n", "columns: [x]", "no rows"),
        ("x,y\n", "", "header or data"),
        ("x,y\ncm,kg\n1,2\n3,4", "", "row 2, column x of t.csv holds 'cm'"),
        ('x,y\n1,"a\n2,b\n3,a\n', "", "row 2: a quote is never closed"),
        ('x,y\n1,"a\n2,b"\n3,a\n', "", "several lines"),
        ("x,y\n1.5kg,2\n7.0kg,3", "", "no plain number"),
        ("x,y\n31 Jan 2024,2\n1 Feb 2024,3", "", "no plain number"),
        ("x,y\n9:30,2\n10:15,3", "", "no plain number"),
        ("x,y\n1,2", f"columns: [{'9' * 5000}]", "no column called"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_doubt_is_an_error_that_names_the_cause(text, options, message):
    with pytest.raises(TflError, match=message):
        read_text(text, options)


def test_classes_keep_their_numbers():
    classes = {}
    assert read_text("k\npear\napple\nfig", "columns: [k]", classes) == [[2], [0], [1]]
    assert read_text("k\npear\nplum", "columns: [k], fill: fig", classes) == [[2], [1]]
    assert read_text("k\nPEAR\nApple.", "columns: [k], fill: fig", classes) == [[2], [0]]
    with pytest.raises(TflError, match=r"row 3, column k .* 'plum'"):
        read_text("k\npear\nplum", "columns: [k]", classes)


def test_a_table_read_whole_keeps_the_column_order_of_training():
    classes = {}
    assert read_text("a,b,k\n1,2,x\n3,4,y", "", classes) == [[1, 2, 0], [3, 4, 1]]
    assert read_text("K,note,b,a\ny,9,6,5", "", classes) == [[5, 6, 1]]


def test_text_for_a_string_tensor_is_left_as_it_is():
    Path("t.csv").write_text("n,text\n1,\uff41  b\n", "utf-8")
    source = parse_source("{file: t.csv, columns: [text]}", "test")
    assert open_source(source, Path(), True, {}).tolist() == [["\uff41  b"]]


def test_json_data_as_programs_write_it():
    Path("quoted.json").write_text('["10", "9", "1.5"]')
    Path("wide").write_text("[1, 2]", "utf-16")
    assert (read("quoted.json"), read("wide")) == ([10, 9, 1.5], [1, 2])
    for text, message in {
        '{"x": 1, "x": 2}': "x is repeated",
        "[[1], [null]]": r"null at \[1, 0\]",
        "": "empty",
    }.items():
        Path("t.json").write_text(text)
        with pytest.raises(TflError, match=message):
            read("t.json")


def test_text_and_booleans_in_odd_binary_forms():
    np.savez(
        "a.npz", big=np.array(["b", "a"], ">U1"), raw=np.array([b"\xdd^", b"a"]), flags=np.uint8([0, 7]).view(bool)
    )
    assert (read("a.npz:big"), read("a.npz:raw")) == ([1, 0], [1, 0])
    flags = open_source(parse_source("a.npz:flags", "test"), Path(), False, {})
    assert flags.view(np.uint8).tolist() == [0, 1]
    np.save("a.npy", np.uint32([0x110000]).view("U1"))
    with pytest.raises(TflError, match="not valid Unicode"):
        read("a.npy")


def test_a_class_too_many_is_shown_among_the_others(tfl):
    Path("t.csv").write_text("k\ncat\n<b>cat</b>\ndog")
    nodes = {"k": "placeholder(int32, [batch])", "loss": "reduce_mean(gather(variable([1.0, 2]), k))"}
    graph = {"nodes": nodes, "train": {"loss": "loss", "data": {"k": {"file": "t.csv", "columns": ["k"]}}}}
    assert "3 classes: '<b>cat</b>', 'cat' and 'dog'" in tfl("train", "g.yaml", graph=json.dumps(graph)).err


def test_sources_as_they_are_typed_in_a_shell(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    Path("t.csv").write_text("x\n1")
    assert read("~/t.csv") == [[1]]
    with pytest.raises(TflError) as raised:
        read("t.csv:x")
    assert read(raised.value.first.help.partition("write ")[2]) == [[1]]
