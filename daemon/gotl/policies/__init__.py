"""Turns the text of `--policy` into policies.

default | paper-lqg | paper-pid     a shipped model
FILE.onnx                           a model
NAME[,key=value...]                 a built-in rule, such as threshold,level=3,gap=2
module:Class[,key=value...]         a user's class
"""

import dataclasses
import difflib
import secrets
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gotl_protocol.admission.loop import Loop
from gotl_protocol.control import Controller
from gotl_protocol.decision import Decision
from gotl_protocol.errors import GotlError, UsageError
from gotl_protocol.policies.acp import Acp, acp_plus
from gotl_protocol.policies.base import Policy
from gotl_protocol.policies.card import ModelCard, model_id
from gotl_protocol.policies.qnetwork import QPolicy
from gotl_protocol.policies.rules import Deadband, FixedRate, Random, SendAll, Threshold
from gotl_protocol.policies.vou import vou, zero_wait
from gotl_protocol.rng import reseed

if TYPE_CHECKING:
    from gotl.plants.spec import PlantSpec

SHIPPED = Path(__file__).parents[1] / "shipped"

RULES: dict[str, Callable[[], Policy]] = {
    "all": SendAll,
    "random": Random,
    "rate": FixedRate,
    "deadband": Deadband,
    "threshold": Threshold,
    "acp": Acp,
    "acp+": acp_plus,
}
# These run a copy of the controller, so they need a plant file.
TWIN_RULES: dict[str, Callable[[Controller], Policy]] = {"zero-wait": zero_wait, "vou": vou}
_LEAST = {"every": 1, "heartbeat": 1, "in_flight": 1}
_MOST = {"share": 1}


@dataclass(frozen=True)
class LoadedPolicy:
    name: str
    """For status, logs and traces. A model's is its card's name and the start of its hash."""
    make: Callable[[], Policy]
    """Gives each loop an instance of its own."""
    card: ModelCard | None = None
    model: bytes | None = None


def load_policy(spec: str, plant: "PlantSpec | None" = None) -> LoadedPolicy:
    """Every fault that can be found before the first sample is found here.

    `plant` serves a rule that needs a plant file and names none.
    """
    shipped = {path.stem: path for path in SHIPPED.glob("*.onnx")}
    if spec.lower() in shipped or spec.lower().endswith(".onnx"):
        from gotl.policies.inference import read_model

        return load_model(read_model(shipped.get(spec.lower(), Path(spec))), spec)
    name, options = parse_spec(spec)
    if ":" in name:
        return LoadedPolicy(spec, _load_class(name, options))
    if name in RULES:
        new_rule = RULES[name]
    elif name in TWIN_RULES:
        new_rule = _twin_rule(name, options.pop("plant", None), plant)
    else:
        known = [*sorted(shipped), *RULES, *TWIN_RULES]
        raise UsageError(f"unknown policy {name!r}; use {', '.join(known)}, FILE.onnx or module:Class")

    def make() -> Policy:
        rule = new_rule()
        for key, text in options.items():
            _set_option(rule, key, text, spec)
        if isinstance(rule, Random):
            reseed(rule.rng, secrets.randbits(62), 0)
        return rule

    make()
    return LoadedPolicy(spec, make)


def parse_spec(spec: str) -> tuple[str, dict[str, str]]:
    """The name and options of a rule, in lower case; or of a user's class, as written."""
    name, *pairs = (part.strip() for part in spec.split(","))
    options = dict(_split_option(pair, spec) for pair in pairs)
    if ":" in name:
        return name, options
    return name.lower(), {key.lower().replace("-", "_"): text for key, text in options.items()}


def files_of(spec: str) -> list[Path]:
    """The model or plant file that a policy names."""
    if spec.lower().endswith(".onnx"):
        return [Path(spec)]
    pairs = (part.partition("=") for part in spec.split(",")[1:])
    return [Path(value.strip()) for key, _, value in pairs if key.strip().lower() == "plant"]


def load_model(model: bytes, source: str) -> LoadedPolicy:
    # A receiver, or a sensor with a plain rule, never pays for importing ONNX Runtime.
    from gotl.policies.inference import open_model

    card, infer = open_model(model, source)
    policy = QPolicy(card, infer)  # it keeps no state
    return LoadedPolicy(f"{card.name}@{model_id(model)}", lambda: policy, card, model)


def _twin_rule(name: str, path: str | None, plant: "PlantSpec | None") -> Callable[[], Policy]:
    from gotl.plants.controller import new_controller
    from gotl.plants.spec import load_plant

    chosen = plant if path is None else load_plant(path)
    if chosen is None:
        raise UsageError(f"the policy {name} needs a plant file; write {name},plant=FILE.toml,level=...")
    return lambda: TWIN_RULES[name](new_controller(chosen))


def _split_option(pair: str, spec: str) -> tuple[str, str]:
    key, equals, value = pair.partition("=")
    if not equals:
        raise UsageError(f"policy {spec}: write {pair!r} as key=value, and a list as 1/2/3")
    return key.strip(), value.strip()


def _set_option(rule: Any, key: str, text: str, spec: str) -> None:
    types = {field.name: field.type for field in dataclasses.fields(rule) if field.init}
    if not types:
        raise UsageError(f"policy {spec}: it takes no options; remove {key!r}")
    if key not in types:
        nearest = difflib.get_close_matches(key, types, n=1, cutoff=0)[0]
        raise UsageError(f"policy {spec}: unknown option {key!r}; did you mean {nearest!r}?")
    current = getattr(rule, key)
    room = len(current) if isinstance(current, list) else 1
    try:
        values = [int(part) if types[key] is int else float(part) for part in text.split("/")]
    except ValueError:
        values = []
    least, most = _LEAST.get(key, 0), _MOST.get(key, 2**31 - 1)
    if not 1 <= len(values) <= room or not all(least <= value <= most for value in values):
        kind = "a whole number" if types[key] is int else "a number"
        span = f"from {least} to {most}" if key in _MOST else f"of {least or 'zero'} or more"
        raise UsageError(f"policy {spec}: {key} must be {kind} {span}, not {text!r}")
    # The last number stands for the remaining components.
    setattr(rule, key, values + values[-1:] * (room - len(values)) if room > 1 else values[0])


def _load_class(name: str, options: dict[str, str]) -> Callable[[], Policy]:
    module, _, attribute = name.partition(":")
    if "" not in sys.path:
        sys.path.append("")  # last, so that a file in the working folder cannot shadow a library
    arguments = {key: _number_or_text(text) for key, text in options.items()}
    try:
        make = getattr(import_module(module), attribute)
        trial = make(**arguments)
    except Exception as error:
        raise GotlError(f"cannot load the policy {name}: {_located(error, module)}") from error
    if not callable(getattr(trial, "decide", None)):
        raise GotlError(f"cannot load the policy {name}: it needs a method decide(loop, now_ms)")
    return lambda: _UsersPolicy(make(**arguments), module)


class PolicyError(Exception):
    """What a user's policy raised, and where."""


@dataclass(frozen=True, slots=True)
class _UsersPolicy:
    policy: Policy
    module: str

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        try:
            return self.policy.decide(loop, now_ms)
        except Exception as error:
            raise PolicyError(_located(error, self.module)) from error


def _located(error: Exception, module: str) -> str:
    """The error, after the last line of the user's own package that led to it. It opens no file."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] == module.partition(".")[0]:
            return f"{frame.f_code.co_filename}:{line}: {text}"
    return text


def _number_or_text(text: str) -> float | str:
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return text
