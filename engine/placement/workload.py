"""A step as the placer sees it: tasks, and the groups of tasks that must share a device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from tfl.engine.graph.nodes import Body, Graph, Node, placed_with
from tfl.engine.program import cost
from tfl.engine.program.ir import Instr, Origin, Tensor, bodies
from tfl.engine.runtime.execution.segments import Item, rough_seconds
from tfl.engine.runtime.simplified_step import Simplified

Leader = Callable[[Origin | None], Origin | None]


def leader_in(graph: Graph) -> Leader:
    """Gives the node that decides where a node runs: the variable that it writes, the loop around it, or itself."""
    controls = {body: node for node in graph.nodes for body in node.args.values() if isinstance(body, Body)}

    def leader(origin: Origin | None) -> Origin | None:
        while isinstance(origin, Node) and origin.body in controls and not origin.beside:
            origin = controls[origin.body]
        return origin and placed_with(origin)

    return leader


@dataclass(eq=False)
class Task:
    """Neighbouring instructions of one node, or with none, a variable's being there. A gradient is a task apart."""

    group: int
    origin: Origin | None
    instrs: list[Instr] = field(default_factory=list)
    needs: dict[Tensor, int] = field(default_factory=dict)  # With the task that makes each.
    given: dict[Tensor, None] = field(default_factory=dict)  # Feeds and constants, which every worker has.
    gives: list[Tensor] = field(default_factory=list)  # To other tasks, or as the step's results.
    fetched_bytes: int = 0
    scratch_bytes: int = 0


class Workload:
    def __init__(self, step: Simplified, leader: Leader) -> None:
        self.step, self._leader = step, leader
        self.groups: dict[Origin | None, int] = {}  # By leader.
        self.tasks: list[Task] = []
        self.users: dict[Tensor, list[int]] = {}
        program, makers = step.program, self._add_tasks()
        self.lasting = {*program.outputs, *program.inputs}  # In memory to the end of the step.
        for tensor in dict.fromkeys([*self.users, *program.outputs]):
            if tensor in makers:
                self.tasks[makers[tensor]].gives.append(tensor)
        for position, tensor in enumerate(program.outputs[:-1]):
            if tensor in makers and position not in step.variables.written:
                self.tasks[makers[tensor]].fetched_bytes += tensor.nbytes
        for task in self.tasks:
            inner = [
                held_bytes(t)
                for instr in task.instrs
                for t in instr.outputs
                if t not in self.users and t not in self.lasting
            ]
            inner += [
                cost.peak_bytes(body)[0] - sum(t.nbytes for t in body.inputs) for i in task.instrs for body in bodies(i)
            ]
            task.scratch_bytes = sum(sorted(inner)[-2:])
        self.items = [
            Item(
                set(task.needs.values()),
                sum(map(rough_seconds, task.instrs)),
                all(i.prim.needs_no_kernel for i in task.instrs),
            )
            for task in self.tasks
        ]

    def _add_tasks(self) -> dict[Tensor, int]:
        program, makers = self.step.program, {}
        for position, node in self.step.variables.read.items():
            makers[program.inputs[position]] = len(self.tasks)
            self.tasks.append(Task(self._group(node), node))
        for node in self.step.variables.written.values():
            self._group(node)
        for instr in (instr for instr in program.instrs if not instr.prim.is_source):
            if not (self.tasks and self.tasks[-1].instrs and self.tasks[-1].origin is instr.origin):
                self.tasks.append(Task(self._group(instr.origin), instr.origin))
            index, task = len(self.tasks) - 1, self.tasks[-1]
            task.instrs.append(instr)
            for tensor in instr.inputs:
                if tensor not in makers:
                    task.given[tensor] = None
                elif makers[tensor] != index and tensor not in task.needs:
                    task.needs[tensor] = makers[tensor]
                    self.users.setdefault(tensor, []).append(index)
            makers |= dict.fromkeys(instr.outputs, index)
        return makers

    def _group(self, origin: Origin | None) -> int:
        return self.groups.setdefault(self._leader(origin), len(self.groups))


def held_bytes(tensor: Tensor) -> int:
    """On the device that makes it."""
    return 0 if tensor.prim and tensor.prim.needs_no_kernel else tensor.nbytes
