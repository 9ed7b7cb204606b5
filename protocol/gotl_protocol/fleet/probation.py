"""Whether a loop has done worse since its model changed.

Squared error is heavy-tailed: one excursion can outweigh a minute of calm. So samples are taken in blocks,
each block counts by the logarithm of its mean, and no block counts for more than a set amount. Evidence of
harm beyond a tolerance then adds up, and good blocks take it away again (a one-sided CUSUM).
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

BLOCK_SAMPLES = 25
LEAST_BASELINE_BLOCKS = 32
_BASELINE_BLOCKS = 120
# A fast loop's blocks hold many samples, and evidence comes by the block.
_LEAST_TRIAL_BLOCKS = 10

_ERROR_TOLERANCE = math.log(1.25)
# These are in units of the baseline's own scatter.
_ERROR_SLACK = 0.5
_ERROR_STEP = 1.25
_ERROR_ALARM = 16.0
_LEAST_SCATTER = 0.25
# One block this far above the worst of the baseline is not given the benefit of the doubt.
_RUNAWAY = math.log(1e4)

_ZERO = 1e-300
_LOG_ZERO = math.log(_ZERO)

_LOSS_TOLERANCE = 0.15
_LOSS_ALARM = 2.0


class Block(NamedTuple):
    log_error: float
    loss: float


class ErrorWatch:
    """Follows one loop all the time, so that a baseline is there when a model comes."""

    def __init__(self) -> None:
        self.fault = ""
        self._tried_samples = 0
        self._judge_error = True
        self._history: deque[Block] = deque(maxlen=_BASELINE_BLOCKS)
        self._samples, self._squared = 0, 0.0
        self._baseline: Block | None = None
        self._scatter = self._worst = self._error_evidence = self._loss_evidence = 0.0
        self._trial: deque[Block] = deque(maxlen=_BASELINE_BLOCKS)

    @property
    def has_baseline(self) -> bool:
        return len(self._history) >= LEAST_BASELINE_BLOCKS

    def observe(self, samples: int, squared_deviation: float, loss: float) -> None:
        """Take the sums since the last call, and the loop's present estimate of its loss."""
        self._samples += samples
        self._squared += squared_deviation
        if (count := self._samples) < BLOCK_SAMPLES:
            return
        block = Block(math.log(min(max(self._squared / count, _ZERO), 1e300)), loss)
        self._samples, self._squared = 0, 0.0
        if self._baseline is None:
            self._history.append(block)
        else:
            self._trial.append(block)
            self._tried_samples += count
            self._judge(block, self._baseline)

    def begin_trial(self, judge_error: bool) -> None:
        """A monitored signal goes its own way whatever is sent, so its error says nothing of the model."""
        self._judge_error = judge_error
        self._samples, self._squared = 0, 0.0
        errors, losses = zip(*self._history, strict=True)
        self._baseline = Block(statistics.median(errors), statistics.median(losses))
        self._worst = max(errors)
        # A mean distance, unlike a median one, grows with the excursions that the old model also had.
        distance = statistics.fmean(min(abs(error - self._baseline.log_error), 3.0) for error in errors)
        self._scatter = max(1.25 * distance, _LEAST_SCATTER)

    def end_trial(self, kept: bool) -> None:
        """The blocks of a model that stays become the baseline for the next."""
        if kept and self._baseline is not None:
            self._history = self._trial.copy()
        self._trial.clear()
        self._baseline, self.fault, self._tried_samples = None, "", 0
        self._error_evidence = self._loss_evidence = 0.0

    def forget(self) -> None:
        """The policy has changed without a trial, so the past is no baseline."""
        self._history.clear()

    def has_passed(self, samples: int) -> bool:
        """A trial goes on for up to twice as long while evidence of harm is building up."""
        doubt = self._error_evidence > _ERROR_ALARM / 2 or self._loss_evidence > _LOSS_ALARM / 2
        progress = min(self._tried_samples / samples, len(self._trial) / _LEAST_TRIAL_BLOCKS)
        return not self.fault and progress >= 1 + doubt

    def _judge(self, block: Block, baseline: Block) -> None:
        rise = block.log_error - baseline.log_error
        if self._judge_error:
            step = (rise - _ERROR_TOLERANCE) / self._scatter - _ERROR_SLACK
            self._error_evidence = max(0.0, self._error_evidence + min(step, _ERROR_STEP))
        self._loss_evidence = max(0.0, self._loss_evidence + block.loss - baseline.loss - _LOSS_TOLERANCE)
        if self._judge_error and block.log_error > self._worst + _RUNAWAY and self._worst > _LOG_ZERO:
            self.fault = "its error ran away, to over 100 times the worst before"
        elif self._error_evidence > _ERROR_ALARM:
            recent = statistics.median(each.log_error for each in list(self._trial)[-12:])
            factor = math.exp(min(recent - baseline.log_error, 700.0))
            self.fault = f"its typical squared error rose to {factor:.3g} times what it was"
        elif self._loss_evidence > _LOSS_ALARM:
            self.fault = f"its loss rose from {baseline.loss:.0%} to {block.loss:.0%}"
