"""`tfl run`."""

from __future__ import annotations

import itertools
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from tfl.cli.cluster.ranks import current_world
from tfl.cli.command_context import Shared
from tfl.cli.options import GRAPH, POSITIVE, RESTORING, SESSION, on_workers, pairs_option, shared_options
from tfl.cli.output.terminal import print_json, printable
from tfl.engine.model.restoring import class_lists, saved_session
from tfl.engine.program.dims import format_shape
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.runtime.feeds import feed_target
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.tools.synthetic_inputs import check_dimensions
from tfl.graphio.data.checkpoints import write_checkpoint
from tfl.graphio.data.outputs.results import RESULT_SUFFIXES, write_results
from tfl.graphio.data.tensors.literals import json_value, to_json
from tfl.graphio.diagnostics import TflError, listed
from tfl.graphio.files import require_writable, write_text

Results = dict[str, Any]
Runner = Callable[[list[str], Mapping[str, Any]], Results]
_RAW_BLOCK = 2**14  # How many values --raw turns into text at a time.


@click.command("run")
@click.argument("file")
@click.option(
    "--steps", type=POSITIVE, metavar="N", help="Run N steps. Default: one, or with --until as many as it takes."
)
@click.option(
    "-o", "--output", metavar="FILE", help=f"Write the last step's results as {listed(RESULT_SUFFIXES, 'or')}."
)
@click.option(
    "--sample-rate", type=click.IntRange(1, 768_000), metavar="N", help="The samples a second of a .wav file for -o."
)
@pairs_option("--text", "texts", "NAME=TEXT", "Feed a text, as the ids of its tokens.")
@click.option("--decode", metavar="NODE", help="Print the ids in NODE as text, step by step.")
@click.option("--tokenizer", metavar="FILE", help="The tokenizer.json for --text and --decode. Default: the model's.")
@click.option("--batch-size", type=POSITIVE, metavar="N", help="Stream the feeds through in batches of N.")
@pairs_option("--carry", "carried", "FEED=FETCH", "Feed a result to the next step.")
@click.option("--until", metavar="NODE", help="Stop after the step in which NODE is true.")
@click.option("--session", "serve", is_flag=True, help='Answer {"feed": {}, "fetch": []} lines from standard input.')
@click.option("--save", metavar="FILE", help="Write a checkpoint after the last step.")
@click.option("--check-numerics", is_flag=True, help="Stop at the first node that makes a NaN or an infinity.")
@click.option("--trace", metavar="FILE", help="Write a Chrome trace of the kernels.")
@click.option("--raw", is_flag=True, help="Print bare values, for the shell.")
@shared_options("device", "devices", "feed", "fetch", *GRAPH, "dim", *RESTORING, "training", "quantize", *SESSION)
@on_workers
def run_command(
    file: str,
    steps: int | None,
    output: str | None,
    sample_rate: int | None,
    texts: dict[str, str],
    decode: str | None,
    tokenizer: str | None,
    batch_size: int | None,
    carried: dict[str, str],
    until: str | None,
    serve: bool,
    save: str | None,
    check_numerics: bool,
    trace: str | None,
    raw: bool,
    **options: Any,
) -> None:
    """Run a graph and print its outputs.

    \b
    Example:
      tfl run model.yaml --feed x=[1,2,3] --fetch y
    """
    shared = Shared(**options)
    if output and output != "-" and Path(output).suffix.lower() not in RESULT_SUFFIXES:
        raise click.BadParameter(f"it must end in {listed(RESULT_SUFFIXES, 'or')}", param_hint="-o")
    if (Path(output or "").suffix.lower() == ".wav") != bool(sample_rate) and not serve:
        raise click.UsageError("-o FILE.wav and --sample-rate N go together, since a tensor does not say its rate")
    if decode and (output or raw or serve):
        raise click.UsageError("--decode prints text, so it cannot have -o, --raw or --session")
    if tokenizer and not texts and not decode:
        raise click.UsageError("--tokenizer needs --text or --decode")
    if raw and shared.as_json:
        raise click.UsageError("--raw and --json cannot be used together")
    if serve and (steps or output or carried or until or raw or file == "-"):
        raise click.UsageError(
            "--session takes its steps from standard input, so it cannot have --steps, -o, --carry, --until, --raw or -"
        )
    session, checkpoint = shared.open_for_running(file), shared.checkpoint()
    graph = session.graph
    check_dimensions(graph, shared.dims)
    world = current_world()
    for path in () if world.rank else (output, save, trace):
        require_writable(path)
    feeds = shared.feed_values(graph, checkpoint, in_batches=batch_size is not None)
    if texts or decode:
        from tfl.cli.generated_text import TextCoder, decoded, print_text
        from tfl.engine.model.inputs import ModelInputs

        coder = TextCoder(ModelInputs(graph), tokenizer, shared.restore)
        feeds |= coder.feeds(texts)
    session.step = checkpoint.state.get("step", 0) if checkpoint else 0
    session.expected_steps = None if until or serve else steps or 1
    if serve or carried:
        session.opening = Opening.CARRIED if carried else Opening.LENGTHS
    elif session.expected_steps == 1:  # The next command will probably have other sizes.
        session.opening = Opening.ALL
    session.timings = [] if trace else None
    runner = _runner(
        session, Mode(shared.training, check_numerics=check_numerics, sizes=tuple(shared.dims.items())), batch_size
    )
    if serve:
        from tfl.cli.stdio_server import Server
        from tfl.engine.model.inputs import ModelInputs

        fetches, roots = list(shared.fetches) or graph.outputs, [graph.document.folder, *shared.roots]
        Server(graph, runner, fetches, feeds, ModelInputs(graph), roots, sample_rate).serve()
    else:
        for name in carried:
            feed_target(graph, name, "--carry")
        fetches = list(dict.fromkeys([decode, *shared.fetches])) if decode else shared.fetched(graph)
        each = _steps(runner, fetches, feeds, steps or (None if until else 1), carried, until)
        if decode:
            prompt = next((feeds.get(feed) for feed, fetch in carried.items() if fetch == decode), None)
            each = decoded(each, decode, coder.tokenizer(), next(map(feeds.get, texts), prompt) if carried else None)
            if not shared.as_json:
                print_text(each, decode)
        results: Results = {}
        for results in each:
            if output is None:
                (print_json if shared.as_json else _print_raw if raw else _print_results)(results)
        if output and not world.rank:
            write_results(output, results, sample_rate or 0)
    if save:
        saved = saved_session(session, class_lists(graph, checkpoint))
        if not world.rank:
            write_checkpoint(save, saved)
    if trace:
        from tfl.engine.tools.benchmark import chrome_trace

        timings = world.gather(session.timings or [])
        if not world.rank:
            write_text(trace, to_json(chrome_trace(timings)))


def _runner(session: Session, mode: Mode, batch_size: int | None) -> Runner:
    if batch_size is None:
        return lambda fetches, feeds: session.run(fetches, feeds, mode)
    from tfl.engine.inference.batches import run_in_batches

    return lambda fetches, feeds: run_in_batches(session, fetches, feeds, mode, batch_size)


def _steps(
    run: Runner,
    fetches: list[str],
    feeds: Mapping[str, Any],
    count: int | None,
    carried: Mapping[str, str],
    until: str | None,
) -> Iterator[Results]:
    everything = list(dict.fromkeys([*fetches, *carried.values(), *([until] if until else [])]))
    for _ in itertools.count() if count is None else range(count):
        results = run(everything, feeds)
        stop = results[until] if until else np.array(False)
        if not isinstance(stop, np.ndarray) or stop.dtype != bool or stop.size != 1:
            raise TflError(
                f"--until needs one boolean, and {until} is not one", help="compare it, or use reduce_all", code="type"
            )
        yield {name: results[name] for name in fetches}
        if stop:
            return
        feeds = {**feeds, **{feed: results[fetch] for feed, fetch in carried.items()}}


def _print_results(results: Results) -> None:
    for name, value in results.items():
        if isinstance(value, list):
            _print_results({f"{name}:{i}": item for i, item in enumerate(value)})
        elif value is None or value.ndim == 0:
            print(
                printable(
                    f"{name} = {_spelled(json_value(value), quoted=value is not None and value.dtype.kind == 'T')}"
                )
            )
        else:
            text = np.array2string(
                value, separator=", ", max_line_width=110, formatter={"bool": lambda b: str(b).lower()}
            )
            gap = "\n" if "\n" in text else " "
            print(printable(f"{name}: {dtype_name(value.dtype)} {format_shape(value.shape)} ={gap}{text}"))
    sys.stdout.flush()


def _spelled(value: Any, quoted: bool = False) -> str:
    return value if isinstance(value, str) and not quoted else json.dumps(value, ensure_ascii=False)


def _print_raw(results: Results) -> None:
    """One line for a scalar or a vector, and one for each row of anything larger."""
    for value in results.values():
        if isinstance(value, list):
            _print_raw(dict(zip(map(str, itertools.count()), value, strict=False)))
        elif value is not None:
            rows = value.reshape(math.prod(value.shape[:-1]), value.shape[-1] if value.ndim else 1)
            spell = _spelled if value.dtype.kind == "b" else str
            block = max(1, _RAW_BLOCK // max(rows.shape[1], 1))
            for start in range(0, len(rows), block):
                print("\n".join(" ".join(map(spell, row)) for row in json_value(rows[start : start + block])))
    sys.stdout.flush()
