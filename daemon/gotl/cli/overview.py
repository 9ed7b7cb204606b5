"""What `gotl status` and `gotl top` both say of a status: its totals, and which loops are worst off."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from gotl.cli.layout import counts, duration, printable, scaled

Status = dict[str, Any]
Loop = dict[str, Any]


def headline(status: Status) -> str:
    verdict, name = "healthy" if status["healthy"] else "UNHEALTHY", status.get("name")
    running = f"pid {status['pid']}, running for {duration(1000 * status['uptime_s'])}"
    return f"gotl {status['role']}{f' {name}' if name else ''}: {verdict} ({running})"


def totals(status: Status) -> Iterator[tuple[str, str]]:
    """A label and a text for each."""
    states = Counter(map(state_of, status["loops"]))
    beyond = f"; {count:,} beyond tolerance" if (count := status.get("beyond_tolerance")) else ""
    yield "loops", counts(dict(states.most_common())) + beyond
    if commands := status.get("commands"):
        yield "commands", counts(Counter(map(state_of, commands)))
    if "gateways" in status:
        yield "gateways", counts(Counter(gateway["state"] for gateway in status["gateways"]))
    if paths := paths_of(status):
        yield "path" if len(paths) == 1 else "worst path", _path(paths, status)
    if budget := status.get("budget"):
        used, forecast = scaled(budget["used_bytes"], "B"), scaled(budget["forecast_bytes"], "B")
        yield "budget", f"{budget['limit']}: used {used}, forecast {forecast} a month"
        if dearest := [f"{each['loop']} {scaled(each['bytes'], 'B')}" for each in budget["dearest"][:3]]:
            yield "dearest", ", ".join(dearest)


def paths_of(status: Status) -> list[dict[str, Any]]:
    return [end["path"] for end in (status, *status.get("gateways", ())) if end.get("path")]


def state_of(loop: Loop) -> str:
    """With the cause in the place of `stale`, or of `up` for a loop whose app has stopped writing."""
    state, cause = loop["state"], loop.get("cause")
    return str(
        f"stale:{cause}" if state == "stale" and cause else cause if state == "up" and cause else state
    )


def name_of(loop: Loop) -> str:
    return printable(f"{loop['from']}:{loop['loop']}" if "from" in loop else str(loop["loop"]))


def trouble(loop: Loop) -> tuple[object, ...]:
    """Lowest for the loop that is worst off, and equal for all that are well."""
    return (
        loop["healthy"],
        not loop.get("cause"),
        loop.get("within_tolerance") is not False,
        not loop["notes"],
    )


def _path(paths: list[dict[str, Any]], status: Status) -> str:
    def worst(name: str) -> float:
        return max(path[name] or 0.0 for path in paths)

    # A receiver's own path is the way back, and it is the gateways' frames whose loss matters there.
    loss = max((gateway["loss"] for gateway in status.get("gateways", ())), default=worst("loss"))
    text = f"round trip {duration(worst('rtt_ms'))}, queue {duration(worst('queue_ms'))}, loss {loss:.1%}"
    if rates := [path["rate_bit_s"] for path in paths if path["rate_bit_s"]]:
        return f"{text}, capacity {scaled(min(rates), 'bit/s')}"
    if "gateways" in status:
        return text
    return text + (", full" if worst("price") else ", has room")
