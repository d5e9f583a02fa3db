"""Switches drafters off while they lose time, and retries them now and then."""

# Amounts are in plain passes of the target.
_ALLOWANCE = 0.012  # what may be lost for each step
_TRIAL_CREDIT = 0.4  # what one trial may lose, beyond catching up
_FIRST_CREDIT = 1.2
_MOST_CREDIT = 5.0  # so that a long good run pays for little of a long bad one
_RESERVE_SHARE, _MOST_RESERVE = 0.5, 20.0  # of what is won beyond that credit
_MOST_SAVINGS = 30.0
_TRIAL_STEPS = 40
_PAUSE = 3.0  # a step that loses more is taken for a pause of the whole process, unless the last one did too


class Throttle:
    def __init__(self) -> None:
        self.is_on = True
        self._credit = _FIRST_CREDIT  # they go off when this runs out
        self._savings = 0.0  # the allowance and some winnings, less all losses; a trial starts when this can pay for it
        self._reserve = 0.0  # sees drafters that have won much through a run of bad luck
        self._trial_steps = 0
        self._last_loss = 0.0

    def skip(self, catching_up: float) -> None:
        """A step in which the drafters were not asked. Asking them would first cost `catching_up`."""
        self._savings = min(self._savings + _ALLOWANCE, _MOST_SAVINGS)
        if not self.is_on and self._savings >= min(_TRIAL_CREDIT + catching_up, _MOST_SAVINGS):
            self.is_on, self._credit, self._trial_steps = True, _TRIAL_CREDIT, _TRIAL_STEPS
            self._savings = min(self._savings, _TRIAL_CREDIT + catching_up)

    def record(self, profit: float, catching_up: float, unchecked_gain: float) -> None:
        """`profit` is the time that the drafters won, less the time that they took.

        Of that time, `catching_up` went on skipped text, which says nothing of whether drafting pays. `unchecked_gain`
        is what right draft tokens would have won had they been checked: after a back-off, scores need time to recover.
        """
        loss = -profit - catching_up
        profit = _ALLOWANCE - catching_up - min(loss, max(_PAUSE, 2 * self._last_loss))
        self._last_loss = loss
        self._savings = min(self._savings + profit, max(self._savings, _MOST_CREDIT))
        credit = self._credit + profit + catching_up + (unchecked_gain if self._trial_steps else 0)
        drawn = min(max(-credit, 0), self._reserve)
        self._reserve = min(self._reserve - drawn + _RESERVE_SHARE * max(credit - _MOST_CREDIT, 0), _MOST_RESERVE)
        self._credit, self._savings = min(credit + drawn, _MOST_CREDIT), self._savings + drawn
        self._trial_steps = max(self._trial_steps - 1, 0)
        self.is_on = self._credit >= 0
