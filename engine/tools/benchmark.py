"""Times steps, from host inputs to host results."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfl.engine.program import cost
from tfl.engine.program.open_programs import at_sizes
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.device import Timing
from tfl.engine.runtime.execution.partition import Plan
from tfl.engine.runtime.session import Session

_LEAST_STEPS = 3
_WARM_UP_SHARE = 0.1
_FIRST = {"Linear algebra": 0, "Networks": 1, "Sources": 3}  # By the family of ops.


class Benchmark:
    def __init__(self, session: Session, step: Callable[[], object], ranks: World = ALONE) -> None:
        """Compiles and runs the first step."""
        self.session, self.step, self.ranks = session, step, ranks
        self.plans: list[Plan] = []
        report = session.on_compile

        def note(plan: Plan) -> None:
            self.plans.append(plan)
            report(plan)

        session.on_compile = note
        self.first = self._time_one()

    def _time_one(self) -> float:
        start = time.perf_counter()
        self.step()
        return time.perf_counter() - start

    def _is_before(self, end: float) -> bool:
        """By any rank's clock, so that all run equally many steps."""
        return bool(self.ranks.largest(time.perf_counter() < end)[0])

    def _time_for(self, seconds: float, least: int) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < least or self._is_before(end):
            times.append(self._time_one())
        return times

    def measure(self, seconds: float) -> dict[str, Any]:
        self._time_for(seconds * _WARM_UP_SHARE, 2)
        times = sorted(self._time_for(seconds, _LEAST_STEPS))
        median, executables = (
            statistics.median(times),
            [segment.executable for plan in self.plans for segment in plan.segments],
        )
        own = {
            "kernels": sum(executable.kernels for executable in executables),
            "launches": sum(executable.launches for executable in executables),
            "host_ops": sum(len({instr.origin for instr in plan.fallbacks}) for plan in self.plans),
            "peak_bytes": sum(executable.peak_bytes for executable in executables),
        }
        counts, repeats = self.session.devices.world.gather(own), self.ranks.size // self.session.devices.world.size
        precisions = [segment.device.precision for plan in self.plans for segment in plan.segments]
        programs = [at_sizes(plan.program, plan.sizes) for plan in self.plans]
        return {
            "device": self.session.device_name,
            **self._hardware(),
            "precision": next((name for name in precisions if name != "float32"), "float32"),
            "median_ms": median * 1e3,
            "min_ms": times[0] * 1e3,
            "p90_ms": times[min(len(times) - 1, int(0.9 * len(times)))] * 1e3,
            "first_ms": self.first * 1e3,
            **{key: sum(part[key] for part in counts) for key in own},
            "gflops": repeats * sum(map(cost.flops, programs)) / median / 1e9,
            "gb_per_s": repeats * sum(map(cost.least_traffic, programs)) / median / 1e9,
            "steps": len(times),
        }

    def _hardware(self) -> dict[str, str]:
        """Of every rank. The host counts only where it was chosen, and not for the ops that fall back to it."""
        used = [segment.device for plan in self.plans for segment in plan.segments if segment.executable.kernels]
        if not self.session.placer:
            host = self.session.devices.host
            used = [self.session.device or host, *(device for device in used if device is not host)]
        by_rank = self.ranks.gather({device.hardware: device.hardware_kind for device in used})
        kinds = {hardware: kind for own in by_rank for hardware, kind in own.items()}
        return {"description": " + ".join(kinds), "kind": " + ".join(dict.fromkeys(kinds.values()))}

    def tune(self, seconds: float) -> int:
        """Lets the device search for faster kernels, and says how many it found."""

        def recompile() -> None:
            self.plans.clear()
            self.session.forget_plans()
            self.step()

        def time_kernels() -> list[Timing]:
            recompile()
            return [timing for timings in self.timed_steps(seconds / 4) for timing in timings]

        found = self.plans[0].device.tune(time_kernels)
        recompile()
        return found

    def timed_steps(self, seconds: float) -> list[list[Timing]]:
        steps: list[list[Timing]] = []
        end = time.perf_counter() + seconds
        while len(steps) < _LEAST_STEPS or self._is_before(end):
            steps.append([])
            self.session.timings = steps[-1]
            self.step()
        self.session.timings = None
        return steps

    def profile(self, seconds: float) -> list[dict[str, Any]]:
        """Each kernel's median time in a step, largest first."""
        steps = self.timed_steps(seconds)
        runs: dict[tuple[str, str, tuple[str, ...]], list[list[Timing]]] = defaultdict(lambda: [[] for _ in steps])
        for i, timings in enumerate(steps):
            for timing in timings:
                runs[timing.kernel, timing.device, timing.nodes][i].append(timing)
        rows = [self._profile_row(*key, by_step) for key, by_step in runs.items()]
        return sorted(rows, key=lambda row: -row["ms"])

    def _profile_row(
        self, kernel: str, device: str, names: Sequence[str], by_step: list[list[Timing]]
    ) -> dict[str, Any]:
        seconds = statistics.median(sum(t.end - t.start for t in timings) for timings in by_step)
        known = self.session.graph.names
        # The node that a kernel is about comes first, and a weight last.
        names = sorted(names, key=lambda name: _FIRST.get(known[name].node.op.family, 2) if name in known else 2)
        nodes = [known[name].node for name in names if name in known]
        places = [at for node in nodes if (at := node.user_location) and not at.source.imported]
        owners = [known[name].node.owner.removesuffix(".return") if name in known else name for name in names]
        return {
            "kernel": kernel,
            "device": device,
            "ms": seconds * 1e3,
            "launches": len(by_step[-1]),
            "gflops": sum(t.flops for t in by_step[-1]) / seconds / 1e9 if seconds else 0.0,
            "schedule": next((timing.schedule for timing in by_step[-1]), ""),
            "nodes": list(dict.fromkeys(owners)),
            "lines": list(dict.fromkeys(map(str, places))),
        }


def chrome_trace(by_rank: Sequence[Sequence[Timing]]) -> Mapping[str, Any]:
    timings = [
        timing._replace(device=f"worker:{rank}/{timing.device}") if rank else timing
        for rank, own in enumerate(by_rank)
        for timing in own
    ]
    devices = list(dict.fromkeys(timing.device for timing in timings))
    names = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": i, "args": {"name": name}} for i, name in enumerate(devices)
    ]
    origin = min((timing.start for timing in timings), default=0.0)
    events = [
        {
            "ph": "X",
            "name": ", ".join(t.nodes) or t.kernel,
            "cat": t.kernel,
            "pid": 0,
            "tid": devices.index(t.device),
            "ts": (t.start - origin) * 1e6,
            "dur": (t.end - t.start) * 1e6,
            "args": {"kernel": t.kernel, "nodes": t.nodes},
        }
        for t in timings
    ]
    return {"traceEvents": [*events, *names], "displayTimeUnit": "ms"}
