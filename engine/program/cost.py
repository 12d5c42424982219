"""How much work a Program is."""

from __future__ import annotations

from tfl.engine.program.ir import Instr, Program, Tensor, bodies, users_in
from tfl.engine.program.open_sizes import typical
from tfl.engine.program.registry import Kind


def contraction_flops(instr: Instr) -> int:
    count: int = instr.apply(instr.prim.flops) if instr.prim.flops else 0
    return count


def iterations(instr: Instr) -> int:
    """How often a body runs. A while loop counts once, since only running it can tell."""
    length: int = instr.attrs.get("length", 1)
    return length


def instr_flops(instr: Instr) -> int:
    if bodies(instr):
        return iterations(instr) * max(map(flops, bodies(instr)), key=typical)
    if instr.prim.kind in (Kind.SOURCE, Kind.VIEW, Kind.COPY, Kind.MARKER) or instr.prim == "cast":
        return 0
    largest = max((tensor.size for tensor in (*instr.inputs[:1], instr.output)), key=typical)
    return contraction_flops(instr) or largest


def flops(program: Program) -> int:
    return sum(map(instr_flops, program.instrs))


def least_traffic(program: Program) -> int:
    """The bytes that must cross memory however well the program is fused: what it is given, and what it gives."""
    users = users_in(program)

    def read(tensor: Tensor) -> int:
        is_looked_up = all(instr.prim == "take" and instr.inputs[0] is tensor for instr in users[tensor])
        return (
            min(tensor.nbytes, sum(instr.output.nbytes for instr in users[tensor])) if is_looked_up else tensor.nbytes
        )

    given = [*program.inputs, *(instr.output for instr in program.instrs if instr.prim == "constant")]
    return sum(map(read, given)) + sum(tensor.nbytes for tensor in program.outputs)


def peak_bytes(program: Program) -> tuple[int, Instr | None]:
    """The most memory in use at once if every instruction makes its own result, and the largest maker."""
    owners: dict[Tensor, Tensor] = {}  # A view keeps its operand's memory in use.
    for instr in (instr for instr in program.instrs if instr.prim.is_view):
        owners |= dict.fromkeys(instr.outputs, owners.get(instr.inputs[0], instr.inputs[0]))
    last_use = {owners.get(tensor, tensor): instr for instr in program.instrs for tensor in instr.inputs}
    outputs = set(program.outputs)
    held: dict[object, int] = {}
    constants = {instr.output for instr in program.instrs if instr.prim == "constant"}  # They are always there.
    now = peak = sum(tensor.nbytes for tensor in (*program.inputs, *constants))
    largest, maker = 0, None
    for instr in program.instrs:
        for output in instr.outputs:
            held[output] = output.nbytes if not instr.prim.is_view or output in outputs else 0
            now += 0 if output in constants else held[output]
            # A view takes no memory, but one larger than any memory would take for ever to read.
            if output.nbytes > largest and (held[output] or instr.prim == "broadcast"):
                largest, maker = output.nbytes, instr
        peak = max(peak, now + max((peak_bytes(body)[0] for body in bodies(instr)), default=0))
        used = [owners.get(tensor, tensor) for tensor in instr.inputs]
        ended = [x for x in used if last_use[x] is instr and x not in outputs and x not in constants]
        now -= sum(held.pop(tensor, 0) for tensor in ended)
    return peak, maker
