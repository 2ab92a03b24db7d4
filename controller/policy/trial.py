"""Finds out by measurement whether an option raises the throughput."""

import numpy as np

# The option is switched often, so that both settings meet the same text and the same machine.
_TURN_STEPS, _TRIAL_STEPS, _PERIOD_STEPS = 16, 256, 8192
_MARGIN = 1.03


class Trial:
    """Each period starts with a trial. The option then stays on only if it gained."""

    def __init__(self) -> None:
        self._steps = 0
        self._tokens, self._seconds = np.zeros((2, 2))  # with the option off, and on

    @property
    def on(self) -> bool:
        if self._steps < _TRIAL_STEPS:
            return self._steps // _TURN_STEPS % 2 == 1
        (off, on), (off_seconds, on_seconds) = self._tokens, self._seconds
        return bool(on * off_seconds > _MARGIN * off * on_seconds)

    def record(self, on: bool, tokens: int, seconds: float) -> None:
        """`on` is how the step ran, which may be as an earlier plan said."""
        if self._steps < _TRIAL_STEPS:
            self._tokens[int(on)] += tokens
            self._seconds[int(on)] += seconds
        self._steps = (self._steps + 1) % _PERIOD_STEPS
        if not self._steps:
            self._tokens[:] = self._seconds[:] = 0
