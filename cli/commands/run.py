"""`tfl run`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from tfl.cli.cluster.ranks import current_world
from tfl.cli.command_context import Shared
from tfl.cli.options import GRAPH, POSITIVE, RESTORING, SESSION, on_workers, pairs_option, shared_options
from tfl.cli.output.results import print_raw, print_results, print_text
from tfl.cli.output.terminal import print_json
from tfl.engine.graph.nodes import Graph
from tfl.engine.inference.generation import Results, Runner, TextCoder, decoded, run_steps
from tfl.engine.runtime.device import Timing
from tfl.engine.runtime.feeds import feed_target
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import Session
from tfl.engine.tools.synthetic_inputs import check_dimensions
from tfl.graphio.data.outputs.results import RESULT_SUFFIXES, write_results
from tfl.graphio.data.tensors.literals import to_json
from tfl.graphio.diagnostics import listed
from tfl.graphio.writer import require_writable, together, write_text


@click.command("run")
@click.argument("file", metavar="MODEL")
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
@click.option("--trace", metavar="FILE", help="Write a Chrome trace of the kernels.")
@click.option("--raw", is_flag=True, help="Print bare values, for the shell.")
@shared_options(
    "check-numerics", "device", "devices", "feed", "fetch", *GRAPH, "dim", *RESTORING, "training", "quantize", *SESSION
)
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
    model, world = shared.runtime().open(shared.files(file)), current_world()
    graph = model.graph
    check_dimensions(graph, shared.dims)
    feeds = shared.feed_values(model, in_batches=batch_size is not None)
    if texts or decode:
        feeds |= (coder := TextCoder(model, tokenizer)).feeds(texts, are_prompts=bool(carried))
    if not world.rank:
        _require_room(graph, output, save, trace)
    count = None if serve else steps or (None if until else 1)
    timings: list[Timing] | None = [] if trace else None
    opening = _opening(bool(carried), serve, count == 1 and not until)
    session = shared.start(model, expected_steps=None if until else count, opening=opening, timings=timings)
    mode = Mode(shared.training, check_numerics=check_numerics, sizes=tuple(shared.dims.items()))
    runner, results = _runner(session, mode, batch_size), Results()
    if serve:
        from tfl.cli.stdio_server import Server

        roots = [graph.document.folder, *shared.roots]
        Server(model, session, runner, list(shared.fetches), feeds, roots, sample_rate, batch_size).serve()
    else:
        for name in carried:
            feed_target(graph, name, "--carry")
        fetches = list(dict.fromkeys([decode, *shared.fetches])) if decode else shared.fetched(graph)
        each = run_steps(runner, fetches, feeds, count, carried, until)
        if decode:
            prompt = next((feeds.get(feed) for feed, fetch in carried.items() if fetch == decode), None)
            each = decoded(each, decode, coder.tokenizer(), next(map(feeds.get, texts), prompt) if carried else None)
            if not shared.as_json:
                print_text(each, decode)
        for results in each:
            if output is None:
                (print_json if shared.as_json else print_raw if raw else print_results)(results)
    with together():
        if output and not world.rank:
            write_results(output, results, sample_rate or 0)
        if save:
            from tfl.engine.model.saving import save_session

            save_session(session, save)
        if trace:
            from tfl.engine.tools.benchmark import chrome_trace

            by_rank = world.gather(timings or [])
            if not world.rank:
                write_text(trace, to_json(chrome_trace(by_rank)))


def _require_room(graph: Graph, output: str | None, save: str | None, trace: str | None) -> None:
    named = [os.path.realpath(path) for path in (output, save, trace) if path and path != "-"]
    if len(set(named)) < len(named):
        raise click.UsageError("-o, --save and --trace each need a file of their own")
    for path in (output, trace):
        require_writable(path)
    if trace:
        from tfl.engine.model.saving import require_no_model

        require_no_model(trace)
    if save:
        from tfl.engine.model.saving import require_savable

        require_savable(graph, save)


def _opening(carries: bool, serves: bool, is_one_step: bool) -> Opening:
    if carries or serves:
        return Opening.CARRIED if carries else Opening.LENGTHS
    return Opening.ALL if is_one_step else Opening.DATA_DEPENDENT  # The next command will probably have other sizes.


def _runner(session: Session, mode: Mode, batch_size: int | None) -> Runner:
    if batch_size is None:
        return lambda fetches, feeds: session.run(fetches, feeds, mode)
    from tfl.engine.inference.large_feeds import run_in_batches

    return lambda fetches, feeds: run_in_batches(session, fetches, feeds, mode, batch_size)
