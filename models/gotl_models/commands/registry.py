"""`gotl model list`, `show`, `promote` and `rollback`."""

import base64
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
from typer import Argument, Option

from gotl.cli.layout import aligned, printable
from gotl_models.fleet.control import DEFAULT_SOCKET, ask_trainer
from gotl_protocol.errors import GotlError, UsageError

if TYPE_CHECKING:
    from gotl.policies import LoadedPolicy

Socket = Annotated[Path, Option(envvar="GOTL_TRAINER_SOCKET", help="The trainer's socket.")]
Site = Annotated[str | None, Option(help="Needed if the trainer serves more than one.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A version number of the trainer's, FILE.onnx, or a shipped model's name."
    ),
]

_LOOK_S = 0.25


def list_(socket: Socket = DEFAULT_SOCKET, site: Site = None, as_json: AsJson = False) -> None:
    """List the trainer's models, and the model that each sensor says it runs."""
    answer = ask_trainer(socket, "list", site=site)
    print(orjson.dumps(answer).decode() if as_json else "\n".join(map(printable, _fleet_lines(answer))))


def show(model: Model, socket: Socket = DEFAULT_SOCKET, site: Site = None, as_json: AsJson = False) -> None:
    """Print a model's card: what it takes, and how it was made. Only a version number needs a trainer."""
    from gotl.policies import load_model

    facts: dict[str, Any] = {}
    if (number := _version_number(model)) is None:
        policy = _load(model)
    else:
        answer = ask_trainer(socket, "show", site=site, version=number)
        policy = load_model(base64.b64decode(answer["model"]), f"of version {number}")
        facts = {"version": number} | {key: answer["version"][key] for key in ("state", "gain", "note")}
    assert policy.card is not None and policy.model is not None
    facts = {"model": policy.name, "bytes": len(policy.model)} | facts | policy.card.model_dump()
    if as_json:
        print(orjson.dumps(facts).decode())
    else:
        print("\n".join(map(printable, aligned(list(_flattened(facts))))))


def promote(
    model: Model,
    socket: Socket = DEFAULT_SOCKET,
    site: Site = None,
    wait: Annotated[
        bool, Option("--wait", help="Follow the rollout; exit with 1 if it is rolled back.")
    ] = False,
) -> None:
    """Sign a model and send it to the canaries. The rest of the site follows if they pass their probation."""
    if (number := _version_number(model)) is None:
        answer = ask_trainer(
            socket, "promote", site=site, model=base64.b64encode(_load(model).model or b"").decode()
        )
    else:
        answer = ask_trainer(socket, "promote", site=site, version=number)
    _tell(f"version {answer['version']} goes to {', '.join(answer['order']['canaries'])} first", answer)
    if wait:
        _follow(socket, answer["site"], answer["version"], answer["order"]["canary"]["rollout"])


def rollback(socket: Socket = DEFAULT_SOCKET, site: Site = None) -> None:
    """Take a model back from its canaries; or, with none on trial, return the site to the model before."""
    answer = ask_trainer(socket, "rollback", site=site)
    fleet = answer["order"]["fleet"]
    target = f"version {fleet['version']}" if fleet else "their configured policies"
    _tell(
        f"version {answer['version']} is withdrawn; the sensors of {answer['site']} return to {target}",
        answer,
    )


def _tell(line: str, answer: dict[str, Any]) -> None:
    print(line + ("" if answer["connected"] else ", once the trainer has its broker again"), flush=True)


def _follow(socket: Path, name: str, number: int, rollout: int) -> None:
    told = ""
    while True:
        site = ask_trainer(socket, "list", site=name)["sites"][0]
        version = site["versions"][number - 1]
        if version["state"] not in ("canary", "fleet"):
            raise GotlError(
                printable(f"version {number} is {version['state'].replace('_', ' ')}: {version['note']}")
            )
        sensors = [each for each in site["daemons"] if each["online"] and each["sampling"]]
        decided = [
            each
            for each in sensors
            if each["rollout"] == rollout and (each["stage"] == "steady" or each["reason"])
        ]
        kept = sum(each["stage"] == "steady" for each in decided)
        if (line := f"{kept} of {len(sensors)} sensors have passed their probation") != told:
            print(told := line, flush=True)
        if version["state"] == "fleet" and len(decided) == len(sensors):
            if kept < len(sensors):
                raise GotlError(
                    f"{len(sensors) - kept} sensors went back by themselves; see: gotl model list"
                )
            return
        time.sleep(_LOOK_S)


def _version_number(model: str) -> int | None:
    digits = model.lower().removeprefix("v")
    return int(digits) if digits.isdecimal() and len(digits) < 10 else None


def _load(model: str) -> "LoadedPolicy":
    from gotl.policies import SHIPPED, load_policy

    shipped = sorted(path.stem for path in SHIPPED.glob("*.onnx"))
    if model.lower() not in shipped and not model.lower().endswith(".onnx"):
        raise UsageError(
            f"{model!r} is not a model; give a version number, FILE.onnx or one of {', '.join(shipped)}"
        )
    return load_policy(model)


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, ""):
            yield [prefix + key, f"{value:.4g}" if isinstance(value, float) else str(value)]


def _fleet_lines(answer: dict[str, Any]) -> Iterator[str]:
    counters, refused = (
        answer["counters"],
        ", ".join(f"{why} {count}" for why, count in answer["refused"].items()),
    )
    yield f"broker   {answer['broker']}: {'connected' if answer['connected'] else 'NOT connected'}"
    yield (
        f"traces   {answer['stored_bytes'] / 2**20:.1f} MiB stored; "
        f"since the start {counters['samples']:,} samples, "
        f"{counters['duplicates']:,} duplicate batches; messages refused: {refused or 'none'}"
    )
    yield from (f"problem  {text}" for text in answer["problems"])
    if not answer["sites"]:
        yield "no daemon has reached this trainer yet"
    for site in answer["sites"]:
        yield from ("", f"site {site['name']}: {site['learning']}")
        yield from (f"problem  {text}" for text in site["problems"])
        if site["versions"]:
            heading = ["VERSION", "STATE", "MODEL", "ADDED (UTC)", "GAIN", "NOTE"]
            yield from ("", *aligned([heading, *map(_version_row, site["versions"])]))
        heading = ["DAEMON", "STATE", "RUNS", "VERSION", "BATCHES", "GAPS", "NOTE"]
        yield from ("", *aligned([heading, *(_daemon_row(each, site["order"]) for each in site["daemons"])]))


def _version_row(version: dict[str, Any]) -> list[str]:
    added = time.strftime("%Y-%m-%d %H:%M", time.gmtime(version["added_s"]))
    gain = f"{version['gain']:.2f}x" if version["gain"] else "-"
    return [str(version["number"]), version["state"], version["name"], added, gain, version["note"]]


def _daemon_row(daemon: dict[str, Any], order: dict[str, Any]) -> list[str]:
    state = daemon["stage"] if daemon["takes_models"] else "online"
    notes = ["canary" * (daemon["name"] in order["canaries"]), daemon["reason"]]
    if daemon["online"] and daemon["role"] == "sensor" and not daemon["sampling"]:
        notes.append("no samples" if daemon["takes_models"] else "takes no models")
    return [
        daemon["name"],
        state if daemon["online"] else "offline",
        daemon["policy"] or "-",
        *map(str, (daemon["version"] or "-", daemon["batches"], daemon["gaps"])),
        "; ".join(filter(None, notes)),
    ]
