"""`gotl demo link`: unstable loops on a slow line whose rate changes, through gotl and a plain relay."""

import secrets
from collections.abc import Iterator

import numpy as np
import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gotl_models.lab.apps import Clock
from gotl_models.lab.demo import picture
from gotl_models.lab.demo.control import DemoRun, LoopResult
from gotl_models.lab.demo.sides import Sides, both_sides
from gotl_models.lab.plants import PERIOD_S, Carrier, Floats, Plants, ThroughGotl
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.plants import RUNAWAY_MSE
from gotl_protocol.errors import UsageError

_RATES_KBIT_S = (384, 48, 160)  # twenty loops that send everything need 328
_DELAY_MS = 12
_A = 1.05
_MOST_SECONDS = 120  # a plant that is left alone for longer overflows


class _Plain:
    def __init__(self, sides: Sides) -> None:
        self._sides = sides

    def send(self, step: int, x: Floats) -> None:
        for loop, state in enumerate(x):
            self._sides.plain_sensor.send_sample(loop, step, [state])

    def receive(self) -> Iterator[tuple[int, int, float]]:
        return ((loop, step, x[0]) for loop, step, x in self._sides.plain_receiver.arrived_samples())


def run(as_json: bool, seconds: float | None, loops: int | None) -> None:
    seconds, loops, seed = seconds or 15.0, loops or 20, secrets.randbits(31)
    if seconds > _MOST_SECONDS:
        raise UsageError(f"`gotl demo link` takes --seconds up to {_MOST_SECONDS}")
    stage_steps = round(seconds / len(_RATES_KBIT_S) / PERIOD_S)
    steps = stage_steps * len(_RATES_KBIT_S)
    line = IpNetwork(schedule=tuple((stage_steps * PERIOD_S, r) for r in _RATES_KBIT_S), delay_ms=_DELAY_MS)
    Console(stderr=True).print(
        f"running two links side by side for {seconds:g} s", style="dim", highlight=False
    )
    with both_sides(line, seed) as sides:
        carriers: dict[str, Carrier] = {
            "gotl": ThroughGotl([sides.sensor], sides.receiver),
            "relay": _Plain(sides),
        }
        plants, clock = (
            {title: Plants(loops, steps, _A, seed) for title in carriers},
            Clock(PERIOD_S, catches_up=True),
        )
        for _ in clock.ticks(steps):
            for title, carrier in carriers.items():
                plants[title].tick(carrier)
        held_share = clock.held_share
    errors = {title: each.states[1:] ** 2 for title, each in plants.items()}
    by_stage = {title: each.reshape(-1, stage_steps, loops).mean(axis=1) for title, each in errors.items()}
    mse = {title: np.median(each, axis=1).tolist() for title, each in by_stage.items()}
    lost = {title: int(np.sum(each.max(axis=0) > RUNAWAY_MSE)) for title, each in by_stage.items()}
    if as_json:
        summary = {
            "loops": loops,
            "seconds": seconds,
            "rates_kbit_s": _RATES_KBIT_S,
            "held_share": held_share,
        }
        runs = {title: {"median_mse": mse[title], "lost": lost[title]} for title in errors}
        print(orjson.dumps(summary | runs).decode())
        return
    table = Table("line", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, colour in zip(errors, picture.COLOURS, strict=True):
        table.add_column(f"{title}\nmedian MSE", justify="right", style=colour, header_style=f"bold {colour}")
    for stage, rate in enumerate(_RATES_KBIT_S):
        table.add_row(f"{rate} kbit/s", *(picture.figure(each[stage]) for each in mse.values()))
    table.add_row("loops lost", *map(str, lost.values()), style="bold")
    results = [
        DemoRun(title, [LoopResult(0, "", "", column.tolist(), []) for column in each.T], seconds)
        for title, each in errors.items()
    ]
    console = Console()
    heading = f"{loops} unstable loops for {seconds:g} s: live daemons, an emulated line whose rate changes\n"
    console.print(Text(heading, "bold"), table, picture.plot(results, console.options.ascii_only))
    console.print(*picture.busy_note(held_share), end="")
