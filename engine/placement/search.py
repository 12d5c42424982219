"""Finds a good site for each group: a few first answers, the best of which is then improved move by move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfl.engine.placement.simulation import Outcome, Problem, simulate
from tfl.engine.placement.workload import held_bytes
from tfl.engine.program.ir import Tensor

_EFFORT = 200_000  # Tasks simulated while improving, which takes a few seconds at most.
_LEAST_GAIN = 0.002  # Of a move.
_LEAST_GAIN_OF_SPLITTING = 0.02  # Each segment also takes time to compile, and estimates are rough.
_FULLNESS = (1.0, 0.9, 0.75, 0.6, 0.5)  # How far to fill the devices, until what passes between them fits too.


class Answer(NamedTuple):
    outcome: Outcome
    chosen: list[int]
    reasons: list[str]


def _score(answer: Answer) -> tuple[float, float]:
    return answer.outcome.excess_bytes, answer.outcome.seconds


def search(problem: Problem) -> Answer:
    sites = problem.topology.sites
    singles = {index: _on_one_site(problem, index) for index, site in enumerate(sites) if not site.is_last_resort}
    single, weights = min(singles.values(), key=_score), _weights(problem)
    best = single
    if any(len(allowed) > 1 for allowed in problem.allowed):
        for fullness in _FULLNESS:
            best = min(best, _Greedy(problem, weights, fullness).answer(), key=_score)
            if not best.outcome.excess_bytes:
                break
        else:
            best = min(best, _packed(problem, weights), key=_score)
        best = _improved(problem, best)
    if single.outcome.excess_bytes or best.outcome.seconds < single.outcome.seconds * (1 - _LEAST_GAIN_OF_SPLITTING):
        return best
    times = [
        f"{_ms(answer.outcome.seconds)} on {sites[index].name}"
        if not answer.outcome.excess_bytes
        else f"no room on {sites[index].name}"
        for index, answer in singles.items()
    ]
    return single._replace(reasons=[f"splitting the step gains nothing: {', '.join(times[:4])}"] * len(single.chosen))


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f} ms"


def _on_one_site(problem: Problem, site: int) -> Answer:
    chosen = [site if site in allowed else allowed[0] for allowed in problem.allowed]
    reason = f"it is quickest with the rest of the step on {problem.topology.sites[site].name}"
    return Answer(simulate(problem, chosen), chosen, [reason] * len(chosen))


def _weights(problem: Problem) -> list[int]:
    """The memory that each group holds for long: its variables and constants, and what its gradient needs."""
    workload, weights = problem.workload, [0] * len(problem.allowed)
    last_task = {task.group: i for i, task in enumerate(workload.tasks)}
    counted: set[Tensor] = set()
    for i, task in enumerate(workload.tasks):
        kept = [
            *task.given,
            *(t for t in task.gives if t in workload.lasting),
            *(task.needs if last_task[task.group] > i else ()),
        ]
        weights[task.group] += sum(
            held_bytes(t) or t.nbytes * (t in task.given)
            for t in set(kept) - counted
            if t.producer or t not in task.needs
        )
        counted.update(kept)
    return weights


class _Greedy:
    """In order, each group goes where it would finish first. It takes along the variables that it is first to use."""

    def __init__(self, problem: Problem, weights: Sequence[int], fullness: float) -> None:
        self.problem, self.tasks, self.topology = problem, problem.workload.tasks, problem.topology
        self.weights = weights
        self.room = [site.memory_bytes * fullness for site in self.topology.sites]
        self.chosen: dict[int, int] = {}
        self.reasons = ["it is written and never read"] * len(weights)
        self.free: dict[int, float] = defaultdict(float)
        self.done = [0.0] * len(self.tasks)
        self.later: dict[int, list[int]] = defaultdict(list)  # Each group's tasks, whose time all counts in its choice.
        for i, task in enumerate(self.tasks):
            self.later[task.group].append(i)

    def answer(self) -> Answer:
        for i, task in enumerate(self.tasks):
            if task.instrs:
                if task.group not in self.chosen:
                    self._choose(i)
                site = self.chosen[task.group]
                for group in self._unplaced(i):
                    self._bring(group, site, f"{task.origin.name if task.origin else 'the step'} uses it first")
                self.done[i] = self.free[self.topology.queue(site)] = (
                    self._start(i, site) + self.problem.seconds[site][i]
                )
        chosen = [self.chosen.get(group, allowed[0]) for group, allowed in enumerate(self.problem.allowed)]
        return Answer(simulate(self.problem, chosen), chosen, self.reasons)

    def _unplaced(self, i: int) -> list[int]:
        groups = dict.fromkeys(self.tasks[maker].group for maker in self.tasks[i].needs.values())
        return [group for group in groups if group not in self.chosen and group != self.tasks[i].group]

    def _start(self, i: int, site: int) -> float:
        arrivals = [self.free[self.topology.queue(site)]]
        for tensor, maker in self.tasks[i].needs.items():
            allowed = self.problem.allowed[group := self.tasks[maker].group]
            source = self.chosen.get(group, site if site in allowed else allowed[0])
            way = self.topology.transfer_seconds(source, site, tensor.nbytes) if source != site else 0.0
            arrivals.append(
                self.done[maker] + way + self.topology.sites[site].rates.segment_us / 1e6 * (source != site)
            )
        return max(arrivals)

    def _choose(self, i: int) -> None:
        group, sites = self.tasks[i].group, self.topology.sites
        weight = sum(self.weights[other] for other in (group, *self._unplaced(i)))
        ends = {
            site: self._start(i, site) + sum(self.problem.seconds[site][task] for task in self.later[group])
            for site in self.problem.allowed[group]
        }
        first, *others = sorted(ends, key=lambda site: (max(0, weight - self.room[site]), ends[site]))
        quickest = min(ends, key=ends.__getitem__)
        if ends[quickest] < ends[first]:
            reason = f"{sites[quickest].name} would be quicker, but has no room"
        else:
            reason = f"it finishes at {_ms(ends[first])}" + "".join(
                f", against {_ms(ends[o])} on {sites[o].name}" for o in others[:1]
            )
        self._put(group, first, reason)

    def _bring(self, group: int, site: int, reason: str) -> None:
        allowed = self.problem.allowed[group]
        if site not in allowed or self.room[site] < self.weights[group]:
            site, reason = max(allowed, key=self.room.__getitem__), "it has the most room"
        self._put(group, site, reason)

    def _put(self, group: int, site: int, reason: str) -> None:
        self.chosen[group], self.reasons[group] = site, reason
        self.room[site] -= self.weights[group]


def _companions(problem: Problem) -> list[list[int]]:
    """Each group, with the variables that it is first to use."""
    tasks, bundles = problem.workload.tasks, [[group] for group in range(len(problem.allowed))]
    for task in tasks:
        for users in (problem.workload.users.get(tensor) for tensor in task.gives if not task.instrs):
            if users and task.group not in bundles[tasks[users[0]].group]:
                bundles[tasks[users[0]].group].append(task.group)
    return bundles


def _packed(problem: Problem, weights: Sequence[int]) -> Answer:
    """For when little else fits: the largest first, each where there is most room."""
    room, chosen = [site.memory_bytes for site in problem.topology.sites], {}
    for bundle in sorted(_companions(problem), key=lambda bundle: -sum(weights[group] for group in bundle)):
        roomiest = max(problem.allowed[bundle[0]], key=room.__getitem__)
        for group in (group for group in bundle if group not in chosen):
            chosen[group] = roomiest if roomiest in problem.allowed[group] else problem.allowed[group][0]
            room[chosen[group]] -= weights[group]
    sites = [chosen[group] for group in range(len(weights))]
    return Answer(simulate(problem, sites), sites, ["it has the most room"] * len(sites))


def _moves(problem: Problem, answer: Answer, bundles: Sequence[list[int]]) -> Iterator[tuple[tuple[int, ...], int]]:
    """Whole segments first, then the groups at their borders, then all others."""
    tasks, chosen = problem.workload.tasks, answer.chosen
    segments = [tuple(dict.fromkeys(tasks[i].group for i in segment)) for segment in answer.outcome.segments]
    edges = [(task.group, tasks[maker].group) for task in tasks for maker in task.needs.values()]
    border = [group for edge in edges if chosen[edge[0]] != chosen[edge[1]] for group in edge]
    singles = [tuple(bundles[group]) for group in (*border, *range(len(chosen)))]
    for groups in dict.fromkeys([*sorted(segments, key=len), *singles]):
        yield from ((groups, site) for site in problem.allowed[groups[0]])


def _improved(problem: Problem, best: Answer) -> Answer:
    bundles, trials = _companions(problem), _EFFORT // max(1, len(problem.workload.tasks))
    before = None
    while best is not before:
        before = best
        for groups, site in _moves(problem, before, bundles):
            moving = [group for group in groups if site in problem.allowed[group] and best.chosen[group] != site]
            if not moving:
                continue
            if (trials := trials - 1) < 0:
                return best
            chosen, reasons = list(best.chosen), list(best.reasons)
            for group in moving:
                chosen[group] = site
            outcome = simulate(problem, chosen)
            if reason := _gain(best.outcome, outcome):
                for group in moving:
                    reasons[group] = reason
                best = Answer(outcome, chosen, reasons)
    return best


def _gain(old: Outcome, new: Outcome) -> str | None:
    if new.excess_bytes != old.excess_bytes:
        return "moving it here makes room" if new.excess_bytes < old.excess_bytes else None
    if new.seconds < old.seconds * (1 - _LEAST_GAIN):
        return f"moving it here shortens the step by {_ms(old.seconds - new.seconds)}"
    is_simpler = new.crossings < old.crossings and new.seconds <= old.seconds
    return "moving it here spares a transfer" if is_simpler else None
