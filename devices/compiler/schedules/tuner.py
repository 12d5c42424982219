"""`bench --tune`: tries each kernel's other schedules, and remembers those that are clearly faster."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from tfl.devices.cache.store import recall, remember
from tfl.devices.compiler.target import Choose
from tfl.engine.runtime.device import Timing
from tfl.graphio.diagnostics import TflError

_TRIALS = 8
_MARGIN = 0.96  # A smaller gain could be noise.


class Tuning:
    def __init__(self, driver: str) -> None:
        self.driver = driver
        self.winners: dict[str, int] = json.loads(recall("tuning", driver) or b"{}")
        self.trial: Choose | None = None

    def chooser(self) -> Choose | None:
        return self.trial or ((lambda key: self.winners.get(key, 0)) if self.winners else None)

    def search(self, time_kernels: Callable[[], Sequence[Timing]]) -> int:
        """Each trial compiles the whole step with every kernel's next schedule, so that each is timed in its place."""
        trials = [self._times(time_kernels, lambda key, trial=trial: trial) for trial in range(_TRIALS)]  # type: ignore[misc]
        best = {key: min(range(_TRIALS), key=lambda trial: trials[trial].get(key, 1e9)) for key in trials[0]}
        # The least of several noisy times flatters itself, so each winner has to win again.
        winners, usual = (
            self._times(time_kernels, lambda key: best.get(key, 0)),
            self._times(time_kernels, lambda key: 0),
        )
        found = {
            key: trial if winners.get(key, 1e9) < _MARGIN * min(usual[key], trials[0][key]) else 0
            for key, trial in best.items()
        }
        self.winners = {key: trial for key, trial in (self.winners | found).items() if trial}
        remember("tuning", self.driver, json.dumps(self.winners).encode())
        return sum(map(bool, found.values()))

    def _times(self, time_kernels: Callable[[], Sequence[Timing]], choose: Choose) -> dict[str, float]:
        self.trial, runs = choose, defaultdict(list)
        try:
            for timing in time_kernels():
                if timing.tuning_key:
                    runs[timing.tuning_key].append(timing.end - timing.start)
        except TflError as error:
            if error.first.code != "device" or choose("") == 0:  # A schedule may need more than the device has.
                raise
        finally:
            self.trial = None
        return {key: statistics.median(times) for key, times in runs.items()}
