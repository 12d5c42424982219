"""The values that a sweep may give to a setting, and Optuna's choice among them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tfl.graphio.diagnostics import TflError
from tfl.graphio.extras import needing_extra

LEARNING_RATE, BATCH_SIZE = "--learning-rate", "--batch-size"  # No node has such a name.
Settings = dict[str, str]
History = Sequence[tuple[Settings, float | None]]  # Less is better, and None is a failure.

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\s*\.\.\s*({_NUMBER})\s*")
_PIECES = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)
_RANDOM_TRIALS, _MOST_REPEATS = 5, 50


class Space(NamedTuple):
    """A list of expressions, or the two ends of a range of numbers."""

    name: str
    values: list[str]
    is_range: bool = False

    @classmethod
    def of(cls, name: str, text: str) -> Space:
        if found := _RANGE.fullmatch(text):
            if float(found[1]) >= float(found[2]):
                raise TflError(f"the range {text} of {name} must rise", code="argument")
            return cls(name, list(found.groups()), True)
        values, depth = [""], 0
        for piece in _PIECES.findall(text):  # A comma inside brackets or quotes belongs to its expression.
            depth += (piece in "([") - (piece in ")]")
            values[-1:] = [values[-1], ""] if piece == "," and not depth else [values[-1] + piece]
        if not all(map(str.strip, values)):
            raise TflError(f"{name} has an empty value in {text}", code="argument")
        return cls(name, list(dict.fromkeys(map(str.strip, values))))

    def listed(self) -> list[str]:
        if self.is_range:
            help = "pass --trials N, or list its values with commas"
            raise TflError(f"a grid cannot hold the range that {self.name} has", help=help, code="argument")
        return self.values

    @property
    def is_whole(self) -> bool:
        return all(re.fullmatch(r"[-+]?\d+", end) for end in self.values) and self.name != LEARNING_RATE

    def distribution(self, distributions: Any) -> Any:
        """A range that spans a factor of ten or more is searched on a scale of logarithms."""
        if not self.is_range:
            return distributions.CategoricalDistribution(self.values)
        low, high = map(self.number, self.values)
        kind = distributions.IntDistribution if self.is_whole else distributions.FloatDistribution
        return kind(low, high, log=0 < 10 * low <= high)

    def number(self, text: str) -> float:
        return int(text) if self.is_whole else float(text)


def suggester(spaces: Mapping[str, Space], seed: int) -> Callable[[History], Settings | None]:
    """Gives a function from the trials so far to new settings, or to None if all have been tried.

    Each call builds its study from the history, so a sweep that is resumed goes on as an unbroken one would.
    """
    with needing_extra("--trials", "sweep"):
        import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {name: space.distribution(optuna.distributions) for name, space in spaces.items()}

    def suggest(history: History) -> Settings | None:
        sampler = optuna.samplers.TPESampler(seed=(seed * 1000 + len(history)) % 2**32, n_startup_trials=_RANDOM_TRIALS)
        study = optuna.create_study(sampler=sampler)
        worst = max((value for _, value in history if value is not None), default=0)
        for settings, value in history:
            params = {name: spaces[name].number(x) if spaces[name].is_range else x for name, x in settings.items()}
            with contextlib.suppress(ValueError):  # A resumed sweep may have narrower spaces.
                value = worst + abs(worst) + 1 if value is None else value
                study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
        for repeat in range(_MOST_REPEATS):
            study.sampler = optuna.samplers.RandomSampler(seed=repeat) if repeat else sampler
            params = study.ask(distributions).params
            found = {name: f"{x:.3g}" if isinstance(x, float) else str(x) for name, x in params.items()}
            if all(found != settings for settings, _ in history):
                return found
        return None

    return suggest
