"""Random tables whose true values are known, and the ways in which programs write them."""

import csv
import datetime
import gzip
import io
import json
import random
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np

NUMBERS = ["price", "Weight kg", "count", "paid", "day"]
CLASSES = ["town", "code"]
COLUMNS = [*NUMBERS, *CLASSES, "note", "id"]
TEXT_FORMATS = ["csv", "tsv", "csv.gz"]
TYPED_FORMATS = ["parquet", "jsonl", "json", "xlsx"]
_TOWNS = ["Bern", "São Paulo", "Ulm, Donau", 'The "Hub"', "Køge", "a;b"]
_CODES = ["00420", "01067", "10115", "00007", "99084"]
WORDS = ["red", "green", "blue", "1", ",", '"']


class Dialect(NamedTuple):
    separator: str = ","
    decimal: str = "."
    thousands: str = ""
    date: str = "%Y-%m-%d %H:%M"
    gap: str = ""
    booleans: tuple[str, str] = ("false", "true")
    encoding: str = "utf-8"
    line_end: str = "\n"
    quoting: int = csv.QUOTE_MINIMAL

    def spell(self, column, value):
        if value is None:
            return self.gap if column in NUMBERS else ""
        if isinstance(value, bool):
            return self.booleans[value]
        if isinstance(value, datetime.datetime):
            return value.strftime(self.date)
        if isinstance(value, str):
            return value
        return f"{value:,}".translate({ord(","): self.thousands, ord("."): self.decimal})

    def spelled(self, rows):
        return [{column: self.spell(column, value) for column, value in row.items()} for row in rows]


def random_dialect(rng: random.Random):
    decimal = rng.choice(".,")
    return Dialect(
        rng.choice(",;|"),
        decimal,
        rng.choice(["", " ", "'", *2 * ("," if decimal == "." else ".")]),
        rng.choice(["%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%y %H:%M", "%d %b %Y %H:%M"]),
        rng.choice(["", "NA", "null", "#N/A", "-999"]),
        rng.choice([("false", "true"), ("FALSE", "TRUE"), ("0", "1")]),
        rng.choice(["utf-8", "utf-8-sig", "utf-16"]),
        rng.choice(["\n", "\r\n"]),
        rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )


def random_rows(rng: random.Random, count):
    """Most cells could be read in two ways. One row, which may stand anywhere, shows the conventions."""

    def row():
        day = datetime.datetime(rng.randint(1999, 2030), rng.randint(1, 12), rng.randint(1, 12), rng.choice([0, 2, 23]))
        cells = {
            "price": rng.choice([rng.randint(1001, 999_999), rng.randrange(1001, 99_999, 2) / 1000, -7]),
            "Weight kg": rng.choice([rng.randrange(1001, 9999, 2) / 1000, 3]),
            "count": rng.choice([rng.randint(1000, 9999), rng.randint(0, 9)]),
            "paid": rng.random() < 0.5,
            "day": day,
            "town": rng.choice(_TOWNS),
            "code": rng.choice(_CODES),
        }
        cells = {column: None if rng.random() < 0.15 else value for column, value in cells.items()}
        return cells | {"note": rng.choice(" \n").join(rng.choices(WORDS, k=rng.randint(1, 4)))}

    telling = {"price": 12345.5, "Weight kg": 0.25, "count": 1234567, "paid": True, "town": "Bern", "code": "00420"}
    rows = [row() for _ in range(count - 1)]
    rows.insert(rng.randrange(count), row() | telling | {"day": datetime.datetime(2024, 3, 31, 2)})
    return [row | {"id": f"r{i}"} for i, row in enumerate(rows)]


def numbers_of(rows):
    """[rows, 8], with NaN for a gap. A date is its month, day, weekday and hour."""

    def parts(day):
        return [day.month, day.day, day.weekday(), day.hour] if day else [None] * 4

    return np.array([[*(row[column] for column in NUMBERS[:-1]), *parts(row["day"])] for row in rows], float)


def shuffled_columns(rng: random.Random, rows):
    order = rng.sample(list(rows[0]), len(rows[0]))
    return [{column: row[column] for column in order} for row in rows]


def as_json(rows):
    return json.loads(json.dumps(rows, default=datetime.datetime.isoformat))


def write_table(name, rows, dialect=None, zoned=False):
    """In the format that the name says. With `zoned`, Parquet holds its times as instants in UTC."""
    suffix, columns, dialect = name.partition(".")[2], list(rows[0]), dialect or Dialect()
    if suffix in TEXT_FORMATS:
        separator, file = "\t" if suffix == "tsv" else dialect.separator, io.StringIO()
        writer = csv.writer(file, delimiter=separator, lineterminator=dialect.line_end, quoting=dialect.quoting)
        writer.writerows([columns, *(row.values() for row in dialect.spelled(rows))])
        data = file.getvalue().encode(dialect.encoding)
        Path(name).write_bytes(gzip.compress(data) if suffix.endswith("gz") else data)
    elif suffix == "json":
        Path(name).write_text(json.dumps(as_json(rows), indent=1))
    elif suffix == "jsonl":
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in as_json(rows)))
    elif suffix == "xlsx":
        import openpyxl

        book = openpyxl.Workbook()
        for cells in [columns, *(list(row.values()) for row in rows)]:
            book.active.append(cells)
        book.save(name)
    else:
        _write_parquet(name, rows, zoned)
    return name


def _write_parquet(name, rows, zoned):
    def kind(column):
        found = {type(row[column]) for row in rows}
        kinds = {str: "VARCHAR", float: "DOUBLE", int: "BIGINT", bool: "BOOLEAN"}
        kinds[datetime.datetime] = "TIMESTAMPTZ" if zoned else "TIMESTAMP"
        return next((sql for python, sql in kinds.items() if python in found), "INTEGER")

    Path("cells.tmp").write_text(json.dumps(as_json(rows)))
    with duckdb.connect() as database:
        database.execute("SET TimeZone = 'UTC'")
        kinds = {column: kind(column) for column in rows[0]}
        database.execute(f"COPY (FROM read_json('cells.tmp', format = 'array', columns = {kinds})) TO '{name}'")
