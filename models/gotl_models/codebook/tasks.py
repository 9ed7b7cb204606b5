"""Task files: the rendezvous on a grid, and any finite task given as tables."""

import math
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from gotl.runtime.tomlfile import Table, read_toml, validate
from gotl_protocol.errors import GotlError

MAX_CELLS = 1024
MAX_AGENTS = 32
MAX_OBSERVATION = 2**20

# The order is the paper's: +x, -x, +y, -y, stay.
MOVES = ((1, 0), (-1, 0), (0, 1), (0, -1), (0, 0))
STAY = 4
REWARD_ALL = 10.0
REWARD_SOME = 1.0

_SHIPPED = Path(__file__).parent / "data"

Chance = Annotated[float, Field(ge=0, le=0.9)]
Index = Annotated[int, Field(ge=0)]


def payoff(everyone: float, anyone: float) -> float:
    """The expected reward of a move, from the chances that all agents enter the goal and that any does."""
    return REWARD_ALL * everyone + REWARD_SOME * (anyone - everyone)


class _Task(Table):
    discount: float = Field(0.9, ge=0.1, le=0.99)
    loss: Chance = 0.0


class Rendezvous(_Task):
    """Agents must step onto the goal together. Files number cells from 1 along rows; the code counts from 0."""

    width: int = Field(8, ge=1)
    height: int = Field(8, ge=1)
    goal: int = 22
    walls: tuple[int, ...] = ()
    slip: Chance = 0.0
    agents: int = Field(2, ge=1, le=MAX_AGENTS)

    @model_validator(mode="before")
    @classmethod
    def _square(cls, given: Any) -> Any:
        """`size = 8` is short for a width and a height of 8."""
        if not isinstance(given, Mapping):
            return given
        rest = {key: value for key, value in given.items() if key.lower() != "size"}
        for size in (given[key] for key in given.keys() - rest.keys()):
            if {"width", "height"} & {key.lower() for key in rest}:
                raise ValueError("give either size, or width and height")
            rest |= {"width": size, "height": size}
        return rest

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cells > MAX_CELLS:
            raise ValueError(f"the grid has {self.cells:,} cells, and the limit is {MAX_CELLS:,}")
        for cell in (self.goal, *self.walls):
            if not 1 <= cell <= self.cells:
                what = "goal" if cell == self.goal else "wall"
                raise ValueError(f"{what} {cell} is off the grid, whose cells are 1 to {self.cells}")
        if self.goal in self.walls:
            raise ValueError(f"cell {self.goal} is both the goal and a wall; move one")
        for cell in range(self.cells):
            if self.distance[cell] < 0 and cell + 1 not in self.walls:
                raise ValueError(f"cell {cell + 1} is walled off from the goal; open a way or make it a wall")
        if not self.starts:
            raise ValueError("there is no free cell to start from; enlarge the grid")
        return self

    @property
    def cells(self) -> int:
        return self.width * self.height

    @cached_property
    def successor(self) -> list[list[int]]:
        """Where each move leads from each cell. A move into a wall or off the grid does nothing."""
        walls = set(self.walls)

        def target(cell: int, dx: int, dy: int) -> int:
            x, y = cell % self.width + dx, cell // self.width + dy
            free = 0 <= x < self.width and 0 <= y < self.height and y * self.width + x + 1 not in walls
            return y * self.width + x if free else cell

        return [[target(cell, *move) for move in MOVES] for cell in range(self.cells)]

    @cached_property
    def distance(self) -> list[int]:
        """Moves from each cell to the goal; -1 for a wall."""
        distance = [-1] * self.cells
        distance[self.goal - 1] = 0
        queue = deque([self.goal - 1])
        while queue:
            cell = queue.popleft()
            for neighbour in self.successor[cell]:
                if distance[neighbour] < 0:
                    distance[neighbour] = distance[cell] + 1
                    queue.append(neighbour)
        return distance

    @cached_property
    def starts(self) -> list[int]:
        return [cell for cell, moves in enumerate(self.distance) if moves > 0]

    @property
    def horizon(self) -> int:
        """Moves after which an episode is given up, with no reward."""
        return math.ceil((30 + 3 * max(self.distance)) / (1 - self.slip))


class Tables(_Task):
    """A finite task. Everything counts from 0, and agent 1's action is the first digit of a joint action."""

    actions: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=1, max_length=MAX_AGENTS)
    observations: tuple[tuple[Annotated[int, Field(ge=0, le=MAX_OBSERVATION)], ...], ...]
    rewards: tuple[tuple[Annotated[float, Field(ge=-1e12, le=1e12)], ...], ...] = Field(min_length=1)
    transitions: tuple[tuple[Index, Index, Index, Annotated[float, Field(ge=0, le=1)]], ...]
    terminal: tuple[Index, ...] = ()
    start: tuple[Annotated[float, Field(ge=0, le=1)], ...] | None = None

    @property
    def agents(self) -> int:
        return len(self.actions)

    @model_validator(mode="after")
    def _check(self) -> Self:
        states, actions, terminal = len(self.rewards), math.prod(self.actions), set(self.terminal)
        for state, row in enumerate(self.rewards):
            if len(row) != actions:
                raise ValueError(f"rewards: state {state} has {len(row)} entries for {actions} joint actions")
        if [len(row) for row in self.observations] != [states] * self.agents:
            raise ValueError(f"observations: give {self.agents} rows (agents) of {states} entries (states)")
        if not terminal < set(range(states)):
            raise ValueError(f"terminal: name some of the states 0 to {states - 1}, but not all")
        if self.start is not None:
            if len(self.start) != states or abs(sum(self.start) - 1) > 1e-3:
                raise ValueError(f"start: give {states} probabilities that sum to 1")
            if any(self.start[state] for state in terminal):
                raise ValueError("start: a terminal state must have probability 0")
        total = [0.0] * (states * actions)
        for state, action, after, chance in self.transitions:
            if max(state, after) >= states or action >= actions:
                raise ValueError(
                    f"transitions: {[state, action, after, chance]} is out of range; "
                    f"states are 0 to {states - 1} and joint actions 0 to {actions - 1}"
                )
            total[state * actions + action] += chance
        for pair, chance in enumerate(total):
            if pair // actions not in terminal and abs(chance - 1) > 1e-3:
                raise ValueError(
                    f"transitions: the probabilities of state {pair // actions}, action {pair % actions} "
                    f"sum to {chance:g}; make them sum to 1, or list the state as terminal"
                )
        return self


Task = Rendezvous | Tables


def load_task(name: str, **changes: float | None) -> Task:
    """Read a task file, or a shipped task by name."""
    shipped = {path.stem: path for path in _SHIPPED.glob("*.toml")}
    if name not in shipped and not Path(name).exists():
        raise GotlError(f"no task {name!r}; give a TOML file, or one of: {', '.join(sorted(shipped))}")
    return changed(parse_task(read_toml(shipped.get(name, Path(name))), name), **changes)


def parse_task(values: Mapping[str, Any], source: str) -> Task:
    keys = {key.lower() for key in values}
    if keys & (Tables.model_fields.keys() - _Task.model_fields.keys()):
        return validate(values, Tables, source)
    task = validate(values, Rendezvous, source)
    if "goal" not in keys:
        raise GotlError(f"{source}: give the 'goal' of a rendezvous, or the tables of another task")
    return task


def changed(task: Task, **changes: float | None) -> Task:
    """`task` with the values that options gave; None leaves a value alone."""
    given = {key: value for key, value in changes.items() if value is not None}
    for key in given.keys() - type(task).model_fields.keys():
        raise GotlError(f"--{key} applies only to a rendezvous task; change the tables instead")
    return validate(task.model_dump() | given, type(task), "options") if given else task
