"""`--budget`: holds the link to a rate, or paces it over the calendar month (UTC) and remembers what is spent.

The file always claims a little more than has been sent, so a crash can waste bytes but never overspend.
"""

import asyncio
import re
import time
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from gotl.runtime import systemd
from gotl.runtime.files import write_atomic
from gotl.service.config import SensorConfig
from gotl_protocol.errors import GotlError
from gotl_protocol.path.budget import Budget, most_tokens

FORMAT = 1

_REVIEW_S = 0.25
_SAVED_MS = 10_000.0
# Kept back for frames from the receiver that were lost on the way, which this end cannot count.
_MARGIN = 0.01
# The pace leaves this share for the events and heartbeats of the month's last hours.
_RESERVE = 0.02
# The file claims ten minutes ahead, or a thousandth of the month within these bounds if that is more.
_CLAIM_S, _CLAIM_SHARE, _CLAIM_BYTES = 600.0, 1e-3, (6_000, 64_000)
# A loop's name and shape cross once a session. At the pace, a few hundred would take many minutes to appear.
_INTRODUCTION_BYTES = 200
# The largest frame, with a heartbeat and their reports, is always paid for by waiting.
_FRAME_DEBT_BYTES = 3000.0


def month_of(wall_s: float) -> tuple[str, float]:
    """The month's name, and the seconds left of it."""
    now = datetime.fromtimestamp(wall_s, UTC)
    end = datetime(now.year + now.month // 12, now.month % 12 + 1, 1, tzinfo=UTC)
    return f"{now:%Y-%m}", end.timestamp() - wall_s


class Month:
    """A monthly budget's sums. Time is an argument, in seconds of the wall clock."""

    def __init__(self, budget: Budget, total_bytes: float, name: str, spent_bytes: int) -> None:
        self.name, self.claimed_bytes = name, spent_bytes
        self._budget, self._total_bytes = budget, total_bytes
        self._base_bytes = spent_bytes - budget.used_bytes
        self._advanced_bytes = 0.0
        budget.saved_ms, budget.credit_bytes, budget.left_bytes = _SAVED_MS, _RESERVE * total_bytes, 0.0

    @property
    def used_bytes(self) -> int:
        return self._base_bytes + self._budget.used_bytes

    @property
    def is_spent(self) -> bool:
        reserve_gone = self._budget.tokens < -self._budget.credit_bytes
        return reserve_gone or self.used_bytes > (1 - _MARGIN) * self._total_bytes - 2000

    def review(self, wall_s: float, introductions: int) -> int | None:
        """Set the pace. If the file should claim more, return how much in all, and then call `on_saved`.

        `introductions` counts each loop once for each session so far.
        """
        budget, (name, left_s) = self._budget, month_of(wall_s)
        # A clock that was set back, as on a board that boots without one, begins no new month.
        if name > self.name:
            self.name, self._base_bytes, self.claimed_bytes = name, -budget.used_bytes, 0
        elif name < self.name:
            left_s = 31 * 86_400.0
        spare_bytes = (1 - _MARGIN - _RESERVE) * self._total_bytes - self.used_bytes
        budget.bytes_per_ms = max(spare_bytes / max(left_s, 60.0), 0.1) / 1000
        # What events have borrowed is paid back by that lower pace, and not by a long silence.
        budget.tokens = (
            max(budget.tokens, -max(_SAVED_MS * budget.bytes_per_ms, _FRAME_DEBT_BYTES))
            if spare_bytes > 0
            else min(budget.tokens, -1e3)
        )
        owed_bytes = min(introductions * _INTRODUCTION_BYTES - self._advanced_bytes, spare_bytes)
        advance_bytes = max(min(owed_bytes, most_tokens(budget) - budget.tokens), 0.0)
        budget.tokens += advance_bytes
        self._advanced_bytes += advance_bytes
        self.on_saved(self.claimed_bytes)
        least_bytes = min(max(_CLAIM_SHARE * self._total_bytes, _CLAIM_BYTES[0]), _CLAIM_BYTES[1])
        step_bytes = max(min(_CLAIM_S, left_s / 20) * 1000 * budget.bytes_per_ms, least_bytes)
        wanted = int(min(self.used_bytes + step_bytes, (1 - _MARGIN) * self._total_bytes))
        return (
            wanted
            if self.claimed_bytes - self.used_bytes < step_bytes / 2 and wanted > self.claimed_bytes
            else None
        )

    def on_saved(self, claimed_bytes: int) -> None:
        self.claimed_bytes = claimed_bytes
        self._budget.left_bytes = claimed_bytes - self.used_bytes


class Allowance:
    name = "budget"

    def __init__(
        self,
        config: SensorConfig,
        budget: Budget,
        dearest: Callable[[], list[dict[str, Any]]],
        introductions: Callable[[], int],
    ) -> None:
        assert config.budget is not None
        self._limit, self._budget, self._dearest = config.budget, budget, dearest
        self._introductions = introductions
        self._started_s = time.monotonic()
        self._month: Month | None = None
        self._problem = ""
        self._closing = False
        self._fleet_is_off = config.fleet is not None and not config.fleet_off_budget
        if not self._limit.monthly:
            budget.bytes_per_ms = self._limit.size_bytes / 1000
            return
        name = f"budget-{zlib.crc32(bytes(config.socket.absolute())):08x}.json"
        self._path = config.budget_file or systemd.state_dir() / name
        self._month = Month(budget, self._limit.size_bytes, *read_spending(self._path))

    async def start(self) -> None:
        if self._month is not None:
            await self._review(self._month)
            if self._problem:
                raise GotlError(f"{self._problem}; choose another budget_file")
            self._task = asyncio.create_task(self._keep_pace(self._month))

    def status(self) -> dict[str, Any]:
        month, budget = self._month, self._budget
        used_bytes = month.used_bytes if month else budget.used_bytes
        per_s = budget.used_bytes / max(time.monotonic() - self._started_s, 1.0)
        problems = [f"{self._problem}, so a restart would forget what is spent"] if self._problem else []
        if month and month.is_spent:
            problems.append("this month's budget is spent, so nothing is sent; raise --budget")
        if month and month.name > (today := month_of(time.time())[0]):
            problems.append(
                f"the clock says {today}, but the budget counts for {month.name}; set the clock, "
                f"or if it is right, stop the daemon and delete {self._path}"
            )
        forecast = used_bytes + per_s * month_of(time.time())[1] if month else per_s * 30 * 86_400
        note = "the broker is not used, since its bytes would come out of the budget; see fleet_off_budget"
        return {
            "limit": str(self._limit),
            "month": month and month.name,
            "used_bytes": used_bytes,
            "forecast_bytes": round(min(forecast, self._limit.size_bytes) if month else forecast),
            "pace_bit_s": round(8000 * budget.bytes_per_ms),
            "dearest": self._dearest(),
            "problems": problems,
            "notes": [note] if self._fleet_is_off else [],
        }

    async def close(self) -> None:
        if self._month is not None:
            self._closing = True
            await self._task
            await self._save(self._month, self._month.used_bytes)

    async def _keep_pace(self, month: Month) -> None:
        while not self._closing:
            await asyncio.sleep(_REVIEW_S)
            await self._review(month)

    async def _review(self, month: Month) -> None:
        if (claim_bytes := month.review(time.time(), self._introductions())) is not None:
            await self._save(month, claim_bytes)
            # Also if that failed: a full disk is no reason to leave a plant without its samples.
            month.on_saved(claim_bytes)

    async def _save(self, month: Month, spent_bytes: int) -> None:
        def write(data: bytes) -> None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(self._path, data, 0o640)

        try:
            await asyncio.to_thread(
                write, orjson.dumps({"format": FORMAT, "month": month.name, "bytes": spent_bytes})
            )
            self._problem = ""
        except (OSError, GotlError) as error:
            self._problem = f"cannot write {self._path} ({getattr(error, 'strerror', error)})"


def read_spending(path: Path) -> tuple[str, int]:
    """The month, and the bytes spent in it."""
    try:
        stored = orjson.loads(path.read_text("utf-8-sig"))
        if stored["format"] > FORMAT:
            raise GotlError(f"{path} has format {stored['format']}, newer than this gotl reads; upgrade gotl")
        if not (re.fullmatch(r"[0-9]{4}-[0-9]{2}", stored["month"]) and stored["bytes"] >= 0):
            raise ValueError
        return stored["month"], int(stored["bytes"])
    except FileNotFoundError:
        return "", 0
    except OSError as error:
        raise GotlError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        raise GotlError(f"{path} is damaged; delete it to count this month's budget from zero") from None
