"""The smallest change of flags that meets some goals, and the load and the replicas with which they are still met."""

import math
from collections.abc import Callable, Iterator

from laggard.diagnosis.replay.fleet import Change, Outcome
from laggard.reports.replay.goals import Scorer
from laggard.reports.replay.predict import Predictor

Progress = Callable[[str], None]
Values = frozenset[tuple[str, int]]  # Flags that differ from today's, with their dashes. A switch is 0 or 1.
MAX_FLAGS = 3  # In one change.
AS_GOOD = 0.05  # Scores that are closer do not justify a larger change.
MAX_RAISE = 8  # Times a flag's value, in one go.
MIN_LOAD, MAX_LOAD, LOAD_PRECISION = 0.05, 16, 1.03


class Search:
    """Tries each flag alone, and then further flags beside the best so far, for as long as that helps."""

    def __init__(self, predictor: Predictor, scorer: Scorer, progress: Progress) -> None:
        self._predictor, self._scorer, self._progress = predictor, scorer, progress
        scheduler = predictor.scheduler
        self._flags = {name: flag for name, flag in scheduler.flags.items() if flag.tried}
        self._now = {name: int(predictor.flags_now.get(name[2:], 0)) for name in self._flags}
        self._slots, self._budget = (scheduler.engine.flags[setting][0] for setting in ("slots", "token_budget"))
        self._of_tokens = {self._budget, *scheduler.engine.flags["prefill_chunk"]}
        self.tried: dict[Values, tuple[float, Outcome | None]] = {}

    def ranked(self) -> list[Change]:
        """The one to take comes first, and then the others by their scores."""
        self._try(best := Values())
        for _ in range(MAX_FLAGS):
            if not (before := self.tried[best][0]):
                break
            for values in self._neighbours(best):
                self._try(values)
            if self.tried[best := min(self.tried, key=self._merit)][0] > before - AS_GOOD:
                break
        if len(best) > 1:  # Beside the later flags, an earlier one may do with less.
            for values in self._neighbours(best):
                if self._size(values) < self._size(best):
                    self._try(values)
        least = min(score for score, _ in self.tried.values())
        good = [values for values, (score, _) in self.tried.items() if score <= (least and least + AS_GOOD)]
        first = min(good, key=self._size)
        return [self._change(each) for each in (first, *sorted(self.tried.keys() - {first}, key=self._merit))]

    def _try(self, values: Values) -> None:
        if values not in self.tried:
            change = self._change(values)
            self._progress(f"replaying setting {len(self.tried) + 1}: {self._predictor.in_words(change)}")
            self.tried[values] = self._scorer.score(change)

    def _change(self, values: Values) -> Change:
        is_switch = {name: flag.kind is bool for name, flag in self._flags.items()}
        return Change({name: str(bool(n)).lower() if is_switch[name] else str(n) for name, n in sorted(values)})

    def _neighbours(self, values: Values) -> Iterator[Values]:
        present, outcome = self._now | dict(values), self.tried[values][1]
        for name, flag in self._flags.items() if outcome else ():
            for value in (*flag.tried, self._now[name]):
                if outcome and (value == self._now[name] or self._may_matter(name, value, present, outcome)):
                    new = present | {name: value}
                    if name == self._budget and not self._starts(new):  # vLLM wants a token for each slot.
                        new[self._slots] = min(new[self._slots], value)
                    yield Values(new.items() - self._now.items())

    def _starts(self, values: dict[str, int]) -> bool:
        replica = self._predictor.fleet.replicas[0].with_flags(self._change(Values(values.items())).flags)
        return not replica.scheduler.refusal(replica.settings)

    def _may_matter(self, name: str, value: int, present: dict[str, int], outcome: Outcome) -> bool:
        """A limit does nothing while it is out of reach."""
        if name != self._slots and name not in self._of_tokens:
            return True
        used = outcome.most_running + 1 if name == self._slots else outcome.most_tokens
        if not value or (present[name] and value > present[name]):
            return present[name] <= used and value <= MAX_RAISE * present[name]
        return used / (4 if name == self._slots else 64) <= value < used

    def _size(self, values: Values) -> tuple[int, float, list[tuple[str, int]]]:
        """How many flags, and how far they move. A limit on tokens that is off counts as the longest step."""
        off = self._scorer.replayer.unchanged[0].most_tokens

        def logged(name: str, value: int) -> float:
            return math.log1p(value or off * (name in self._of_tokens))

        return (
            len(values),
            sum(abs(logged(name, n) - logged(name, self._now[name])) for name, n in values),
            sorted(values),
        )

    def _merit(self, values: Values) -> tuple[float, object]:
        return self.tried[values][0], self._size(values)


def most_load(fits: Callable[[float], bool], fits_today: bool) -> float | None:
    """None if not even the least load fits."""
    low, high = (1.0, 2.0) if fits_today else (0.5, 1.0)
    while fits_today and fits(high):
        if high >= MAX_LOAD:
            return high
        low, high = high, 2 * high
    while not fits_today and not fits(low):
        if low < 2 * MIN_LOAD:
            return None
        low, high = low / 2, low
    while high / low > LOAD_PRECISION:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def fewest(fits: Callable[[int], bool], least: int, most: int) -> int | None:
    """None if not even the most do."""
    if not fits(most):
        return None
    while least < most:
        middle = (least + most) // 2
        least, most = (least, middle) if fits(middle) else (middle + 1, most)
    return most
