"""Keeps on disk what is slow to compute and does not depend on the candidate: rivals' settings and scores."""

import ast
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from gotl.runtime.files import write_atomic
from gotl_models.bench.case import FIRST_TUNING_SEED, Case, Entrant
from gotl_protocol.errors import GotlError

T = TypeVar("T")

_PROBE_SHARE = 0.2
_MODULES = (
    *(f"gotl_protocol.policies.{name}" for name in ("rules", "acp", "twin", "vou")),
    *(f"gotl_models.bench.{name}" for name in ("case", "tuning", "result")),
)


def remembered(kind: type[T], case: Case, probe: Entrant, question: object, compute: Callable[[], T]) -> T:
    """`compute()`, or its stored answer to the same question on the same case with the same code.

    The rivals' and the tuner's code is compared as written. The rest of the simulator is compared by what
    it does: a short run of `probe` is part of the key, bit for bit.
    """
    tally = probe.scenario(case.shortened(_PROBE_SHARE)).tally(FIRST_TUNING_SEED)
    sums = [tally[name].tolist() for name in ("squared_error", "admitted", "sent", "delivered", "rtt_ms")]
    key = hashlib.sha256(repr((_code(), case, question, sums)).encode()).hexdigest()[:32]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gotl" / "bench"
    adapter = TypeAdapter(kind)
    with suppress(OSError, ValidationError):
        return adapter.validate_json((folder / f"{key}.json").read_bytes())
    answer = compute()
    with suppress(OSError, GotlError):  # without a cache it is only slower
        folder.mkdir(parents=True, exist_ok=True)
        write_atomic(folder / f"{key}.json", adapter.dump_json(answer))
    return answer


@cache
def _code() -> str:
    specs = filter(None, map(find_spec, _MODULES))
    trees = "".join(ast.dump(ast.parse(Path(spec.origin or "").read_text())) for spec in specs)
    return hashlib.sha256(trees.encode()).hexdigest()
