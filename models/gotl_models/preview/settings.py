"""From `--tolerance` and `--budget` to a sensor's settings file, and from that text to what its endpoint takes."""

import math
import tempfile
import tomllib
from decimal import ROUND_DOWN, Context, Decimal
from pathlib import Path
from typing import NamedTuple

from gotl.runtime.tomlfile import toml_value
from gotl.sensor.settings import SensorFiles, load_files
from gotl.service.config import ByteLimit, SensorConfig, load_config
from gotl_models.preview.recording import RecordedSignal, Recording
from gotl_protocol.errors import UsageError
from gotl_protocol.wire.keys import SECRET_BYTES, format_key
from gotl_protocol.wire.values import matcher

DEFAULT_SHARE = 0.01

Tolerances = dict[str, float]
"""By the signal's name."""

_THREE_DIGITS = Context(3, ROUND_DOWN)


class Rule(NamedTuple):
    pattern: str
    size: float
    of_span: bool


def read_rules(texts: list[str]) -> list[Rule]:
    """Those for all signals come first, so that one with a name wins wherever it stands."""
    rules = [Rule("*", DEFAULT_SHARE, True)]
    for text in sorted(texts, key=lambda text: "=" in text):
        pattern, _, size = text.strip().rpartition("=")
        try:
            number = float(size.removesuffix("%"))
        except ValueError:
            number = math.nan
        if not 0 <= number < 1e100:
            raise UsageError(
                f"--tolerance {text!r:.60}: write 0.5 in the signal's units, 1% of its range, or NAME=0.5"
            )
        rules.append(Rule(pattern.strip() or "*", number / (100 if "%" in size else 1), "%" in size))
    return rules


def tolerances_of(rules: list[Rule], signals: list[RecordedSignal]) -> Tolerances:
    tolerances = {}
    for pattern, size, of_span in rules:
        fits = matcher(name + end for name in (pattern, pattern.lstrip("/")) for end in ("", ".*"))
        if not (fitting := [signal for signal in signals if fits(signal.name)]) and pattern != "*":
            raise UsageError(f"--tolerance: the recording has no signal of numbers named {pattern!r}")
        for signal in fitting:
            rounded = _THREE_DIGITS.create_decimal(Decimal(f"{size * signal.span:.12g}"))
            tolerances[signal.name] = float(rounded) if of_span else size
    return tolerances


def to_toml(recording: Recording, tolerances: Tolerances, budget: str | None) -> str:
    lines = [
        "# From gotl preview, which overwrites this file. Each table is named as the app or bridge names its loop.",
        "# gotl sensor --config THIS_FILE --socket PATH --link udp://HOST:PORT --key-file FILE",
    ]
    lines += [f"budget = {toml_value(budget)}"] if budget else []
    for series in recording.series:
        lines += ["", f"[loops.{toml_value(series.name)}]", 'goal = "monitor"']
        sizes = {
            signal.field: tolerances[signal.name] for signal in series.signals if tolerances[signal.name]
        }
        lines += [
            f"tolerance{f'.{toml_value(field)}' if field else ''} = {size!r}" for field, size in sizes.items()
        ]
        lines += [f"ignore = {toml_value(series.ignore)}"] if series.ignore else []
    return "\n".join(lines) + "\n"


def load(toml: str) -> SensorFiles:
    """As the daemon would, with stand-ins for its flags."""
    with tempfile.TemporaryDirectory() as folder:
        key_file = Path(folder, "key")
        key_file.touch(0o600)
        key_file.write_text(format_key(bytes(range(SECRET_BYTES))))
        flags = {"socket": "unused", "link": "udp://127.0.0.1:1", "key_file": key_file, "name": "gateway"}
        return load_files(load_config(SensorConfig, None, tomllib.loads(toml) | flags))


def read_budget(text: str) -> ByteLimit | None:
    return load(f"budget = {toml_value(text)}").config.budget
