"""The one loop that maps a model over examples, for `run`, `predict`, `eval` and training's own passes."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tfl.engine.graph.nodes import Ref
from tfl.engine.inference.dataset import Batch
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import TflError

_MOST_AHEAD, _AHEAD_BYTES = 15, 2**21  # Batches made together, since each hand-over between threads takes time.


def map_batches(
    session: Session,
    fetches: Sequence[Ref],
    batches: Iterator[Batch],
    mode: Mode,
    steps: int | None = None,
    opening: Opening | None = None,
) -> Iterator[tuple[Batch, list[Any]]]:
    """Each batch with its results. No variable changes. `steps` and `opening` replace the session's."""
    for batch in batches if steps == 1 else made_ahead(batches):
        with session.expecting(steps, opening):
            results = session.evaluate(fetches, batch.feeds, mode, batch.share, commit=False)
        yield batch, results


def made_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """The same batches, of which the next few are made ready while these are being used."""

    def some() -> tuple[list[Batch], TflError | None]:
        made: list[Batch] = []
        try:
            made += itertools.islice(batches, 1)
            nbytes = sum(value.nbytes for batch in made for value in batch.feeds.values())
            made += itertools.islice(batches, min(_MOST_AHEAD, _AHEAD_BYTES // max(nbytes, 1)))
        except TflError as error:  # It waits for its turn, so that the same step meets it in every run.
            return made, error
        return made, None

    context = contextvars.copy_context()  # The files that the worker reads are the caller's inputs.
    with ThreadPoolExecutor(1) as worker:
        coming = worker.submit(context.run, some)
        while any(outcome := coming.result()):
            coming = worker.submit(context.run, some)
            yield from outcome[0]
            if outcome[1]:
                raise outcome[1]
