"""Prints what `tfl eval` has measured."""

from __future__ import annotations

from tfl.cli.output.terminal import format_measures, print_table, printable
from tfl.engine.inference.evaluation import Evaluation
from tfl.engine.program.dtypes import Array
from tfl.engine.training.insights import Confusions, class_scores
from tfl.graphio.diagnostics import counted

_MOST_CLASSES_PRINTED = 40  # More would fit no terminal.


def print_evaluation(found: Evaluation, matrices: Confusions) -> None:
    print(f"{counted(found.examples, 'example')}: {format_measures(found.figures)}")
    for name, values in found.tables.items():
        if name in matrices:
            _print_matrix(name, *matrices[name])
        else:
            print(printable(f"{name}: {values}"))
    _print_classes(class_scores(matrices))


def print_importance(figure: str, costs: dict[str, float]) -> None:
    print(f"\nhow much worse {printable(figure)} gets when a column is shuffled")
    print_table(["column", "cost"], ([name, f"{cost:.3g}"] for name, cost in costs.items()), [1])


def _print_classes(classes: dict[str, dict[str, float | None]]) -> None:
    if 0 < len(classes) <= _MOST_CLASSES_PRINTED:
        print()
        rows = [
            [
                name,
                *("-" if own[key] is None else f"{own[key]:.3f}" for key in ("precision", "recall")),
                f"{own['examples']:,}",
            ]
            for name, own in classes.items()
        ]
        print_table(["class", "precision", "recall", "examples"], rows, [1, 2, 3])


def _print_matrix(name: str, counts: Array, names: list[str]) -> None:
    if len(names) > _MOST_CLASSES_PRINTED:
        print(f"\n{printable(name)} has {len(names):,} classes; draw it with -o FILE.svg, or see --json")
        return
    print(f"\n{printable(name)}: a row for each true class, and a column for each predicted one")
    rows = [[true, *map(str, row)] for true, row in zip(names, counts.tolist(), strict=True)]
    print_table(["", *map(printable, names)], rows, range(1, len(names) + 1))
