"""`gotl demo rendezvous`: agents meet on a grid, steered by a controller that hears only their symbols."""

import json
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from gotl.client import DaemonError, Receiver, Sample, Sensor
from gotl_models.codebook.belief import LOST, Team
from gotl_models.codebook.book import load_book
from gotl_models.codebook.tasks import REWARD_ALL, Rendezvous, payoff
from gotl_models.lab.rig import LabRig

# Rebuild with: gotl codebook learn --symbols 3 --loss 0.1 --out FILE
CODEBOOK = Path(__file__).parents[2] / "codebook" / "data" / "rendezvous.json"

# A symbol that has not come by the end of its step counts as lost.
_STEP_S = 0.2
# Agents take turns, as frames that start together collide.
_TURN_S = 0.04
_COLOURS = ("cyan", "magenta", "yellow", "green", "blue", "red")


@dataclass
class Episode:
    starts: list[int]  # cell numbers
    best_return: float  # with full information
    steps: int = 0
    lost_messages: int = 0
    met: bool = False
    discounted_return: float = 0.0


class _Game:
    """The agents' side knows the cells; the controller's side sees only what the receiver hands it."""

    def __init__(self, sensors: list[Sensor], receiver: Receiver, show: Callable[[Text], None]) -> None:
        book = load_book(CODEBOOK)
        assert isinstance(book.task, Rendezvous)
        self.task, self.plan = book.task, book.plan()
        self.picture = Text()
        self._sensors, self._receiver, self._show, self._step = sensors, receiver, show, 0

    def play(self) -> Episode:
        task, team = self.task, Team(self.plan, len(self._sensors))
        cells = random.choices(task.starts, k=len(self._sensors))
        farthest = max(task.distance[cell] for cell in cells)
        episode = Episode([cell + 1 for cell in cells], REWARD_ALL * task.discount ** (farthest - 1))
        while episode.steps < task.horizon and self.plan.goal not in cells:
            end_s = time.monotonic() + _STEP_S + _TURN_S * (len(cells) - 1)
            symbols = self._exchange(cells, end_s)
            moves = team.moves(symbols)
            believed = {cell for belief in team.beliefs for cell in belief.cell[: belief.count]}
            heard = " ".join("lost" if symbol == LOST else str(symbol) for symbol in symbols)
            self._draw(cells, believed, f"step {episode.steps + 1}, the controller heard: {heard}")
            time.sleep(max(0.0, end_s - time.monotonic()))
            cells = [task.successor[cell][move] for cell, move in zip(cells, moves, strict=True)]
            episode.steps += 1
            episode.lost_messages += symbols.count(LOST)
        episode.met = set(cells) == {self.plan.goal}
        episode.discounted_return = task.discount ** (episode.steps - 1) * payoff(
            episode.met, self.plan.goal in cells
        )
        outcome = f"{'met' if episode.met else 'failed to meet'} after {episode.steps} steps"
        starts = [cell - 1 for cell in episode.starts]
        self._draw(starts, set(), f"from these starts they {outcome}; full information takes {farthest}")
        return episode

    def _exchange(self, cells: list[int], end_s: float) -> list[int]:
        self._step += 1
        symbols = [LOST] * len(cells)

        def listen(until_s: float) -> None:
            while LOST in symbols and (item := self._receiver.receive(until_s - time.monotonic())):
                if isinstance(item, Sample) and item.step == self._step:
                    symbols[item.loop - 1] = int(item.x[0])

        for sensor, cell in zip(self._sensors, cells, strict=True):
            sensor.send(cell + 1, self._step)
            listen(time.monotonic() + _TURN_S)
        listen(end_s)
        return symbols

    def _draw(self, cells: list[int], believed: set[int], caption: str) -> None:
        text = self.picture = Text()
        for cell in range(self.task.cells):
            if cell in cells:
                agent = cells.index(cell)
                text.append(f" {chr(ord('A') + agent)} ", f"bold reverse {_COLOURS[agent % len(_COLOURS)]}")
            elif cell == self.plan.goal:
                text.append(" * ", "bold green")
            elif cell in believed:
                text.append(f"({self.plan.symbol[cell]})")
            else:
                text.append(f" {self.plan.symbol[cell]} ", "dim")
            if (cell + 1) % self.task.width == 0:
                text.append("\n")
        text.append("letters: agents   *: goal   digits: each cell's symbol   ( ): where one may be\n", "dim")
        text.append(caption)
        self._show(text)


def run(as_json: bool, seconds: float | None, loops: int | None) -> None:
    """Play episodes for `seconds`, and finish the last."""
    agents, console = loops or 2, Console(stderr=True, highlight=False)
    episodes: list[Episode] = []
    console.print(f"starting a radio, a receiver and {agents} sensors", style="dim")
    with LabRig() as rig, ExitStack() as stack:
        rig.radio("testbed", agents)
        rig.receiver("--codec", CODEBOOK)
        for loop in range(1, agents + 1):
            rig.sensor(loop, "--codec", CODEBOOK)
        rig.wait_until_up()
        sensors = [stack.enter_context(Sensor(path, timeout_s=30)) for path in rig.sensor_sockets.values()]
        receiver = stack.enter_context(Receiver(rig.receiver_socket))
        live = Live(console=console, auto_refresh=False, transient=True)
        if console.is_terminal:
            stack.enter_context(live)
        game = _Game(sensors, receiver, lambda text: live.update(text, refresh=console.is_terminal))
        end_s = time.monotonic() + (seconds or 15.0)
        try:
            while not episodes or time.monotonic() < end_s:
                episodes.append(game.play())
                rig.check()
                time.sleep(2 * _STEP_S)
        except DaemonError:
            rig.check()  # the daemon's own last words say more
            raise
    score = sum(each.discounted_return for each in episodes) / sum(each.best_return for each in episodes)
    messages, lost = (
        agents * sum(each.steps for each in episodes),
        sum(each.lost_messages for each in episodes),
    )
    if as_json:
        summary = {"agents": agents, "symbols": game.plan.symbols, "score": score, "messages": messages}
        print(json.dumps(summary | {"lost_messages": lost, "episodes": list(map(asdict, episodes))}))
        return
    Console(highlight=False).print(
        game.picture,
        f"\n{agents} agents, {game.plan.symbols} symbols: live daemons, emulated radio (testbed)",
        f"They met in {sum(each.met for each in episodes)} of {len(episodes)} episodes, "
        f"with {lost} of {messages} messages lost or late.",
        f"The return was {score:.2f} of the best with full information.",
        sep="\n",
    )
