"""A lowered step, simplified and cut down to the variables that it still reads."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from tfl.engine.ops.step import Variable
from tfl.engine.program.chains import order_products
from tfl.engine.program.ir import Program, Tensor
from tfl.engine.program.row_chunks import with_logits_in_chunks
from tfl.engine.program.simplify import simplify
from tfl.engine.program.storage_formats import Encoding
from tfl.engine.program.verifier import verified
from tfl.engine.program.weight_uses import choose_encodings, with_encodings
from tfl.engine.runtime.execution.partition import Variables
from tfl.engine.runtime.lowering.signature import Signature
from tfl.engine.runtime.lowering.step_program import Lowered
from tfl.engine.runtime.state.encoded_weights import encoded
from tfl.engine.runtime.state.sparse_updates import patch_between
from tfl.graphio.data.tensors.stored import Storage


class Simplified(NamedTuple):
    lowered: Lowered
    program: Program
    read: list[Variable]
    variables: Variables
    signature: Signature


def simplified(
    lowered: Lowered,
    program: Program,
    optimize: bool,
    quantize: str | None = None,
    in_place: bool = False,
    kept: Container[str] = (),
    changing: Container[str] = (),
    narrow: Mapping[str, Storage] = {},
) -> Simplified:
    """With `in_place`, a variable of which only a few rows change is not written whole. The variables that are
    `kept` get no storage format. Nothing is prepared from those that other steps keep `changing`. `narrow` has
    the format of each variable that was restored in fewer bits than its type has."""
    step, fetched = lowered.tracer.step, len(lowered.fetched)
    finals = dict(zip(lowered.written, verified(program).outputs[fetched:], strict=False))
    patches = {v: patch for v, final in finals.items() if in_place and (patch := patch_between(v.start, final))}
    written = [variable for variable in finals if variable not in patches]
    parts = [tensor for patch in patches.values() for tensor in patch]
    if patches:
        changes = [*parts, *map(finals.__getitem__, written)]
        program = Program(program.inputs, [*program.outputs[:fetched], *changes, program.outputs[-1]])
    program = order_products(simplify(program)) if optimize else simplify(program, optimize=False)
    # Simplifying has merged the indices that several patches share.
    places = {part: fetched + i for i, part in enumerate(dict.fromkeys(program.outputs[fetched:][: len(parts)]))}
    found = [places[part] for part in program.outputs[fetched:][: len(parts)]]
    program.outputs[fetched : fetched + len(parts)] = places

    # Simplifying drops the marks of differentiation, and with them some reads.
    first = len(program.inputs) - len(lowered.read)
    pairs = zip(lowered.read, program.inputs[first:], program.used_inputs()[first:], strict=True)
    read = {variable: tensor for variable, tensor, is_used in pairs if is_used or variable in patches}
    program.inputs[first:] = read.values()
    steady = {x: v.name for v, x in read.items() if v not in step.latest and v.name not in changing}
    candidates = [x for x, name in steady.items() if name not in kept]
    stored = {x: narrow[steady[x]] for x in candidates if steady[x] in narrow}
    encodings = choose_encodings(program, candidates, quantize, stored) if optimize or quantize else {}
    input_of = {variable: first + i for i, variable in enumerate(read)}
    output_of = {variable: fetched + len(places) + i for i, variable in enumerate(written)}
    variables = Variables(
        {position: variable.start.origin for variable, position in input_of.items()},
        {position: variable.start.origin for variable, position in output_of.items()},
        [first + i for i, tensor in enumerate(read.values()) if tensor in steady],
        as_written=not optimize,
        replaces={position: input_of[variable] for variable, position in output_of.items() if variable in read},
    )
    signature = lowered.signature(list(read), written, lowered.layout)._replace(
        patched={variable.name: (found[2 * i], found[2 * i + 1]) for i, variable in enumerate(patches)},
        encodings={steady[x]: encoding for x, encoding in encodings.items() if x in steady},
    )
    program = _with_words(program, encodings)
    program = with_logits_in_chunks(program) if optimize else program
    return Simplified(lowered, program, list(read), variables, signature)


def _with_words(program: Program, encodings: Mapping[Tensor, Encoding]) -> Program:
    found = {x: encoded(x.value, encoding) for x, encoding in encodings.items() if x.producer and x.value is not None}
    constants = {x: words for x, words in found.items() if words is not None}
    encodings = {x: encoding for x, encoding in encodings.items() if x in constants or x not in found}
    return with_encodings(program, encodings, constants) if encodings else program
