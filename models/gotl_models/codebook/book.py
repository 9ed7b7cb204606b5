"""The whole of a codebook file: the encoders that a daemon needs, with the task and the controller."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from gotl.runtime.codecs import read_codebook
from gotl_models.codebook.belief import MAX_SYMBOLS, Plan, make_plan
from gotl_models.codebook.tasks import Rendezvous, Task, parse_task
from gotl_protocol.codecs.symbols import Encoders

MAX_MEMORY = 16

Method = Literal["search", "absa1", "absa2", "saic", "random"]
Controller = Literal["belief", "dqn"]
Solver = Literal["value-iteration", "q-learning"]


class Estimate(NamedTuple):
    mean: float
    standard_error: float

    @classmethod
    def of(cls, returns: Any) -> Self:
        return cls(float(np.mean(returns)), float(np.std(returns)) / math.sqrt(len(returns)))


class _Controller(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class BeliefWeights(_Controller):
    kind: Literal["belief"] = "belief"
    curiosity: float
    confidence: float = Field(gt=0, le=1)
    cost: list[float]


class SymbolNetwork(_Controller):
    """A Q-network over the last `memory` messages, with a ReLU between layers."""

    kind: Literal["dqn"] = "dqn"
    memory: int = Field(ge=1, le=MAX_MEMORY)
    weights: list[list[list[float]]] = Field(min_length=1)
    biases: list[list[float]]


class Relay(_Controller):
    """The one encoder reads the joint state, and each symbol stands for a joint action."""

    kind: Literal["relay"] = "relay"
    actions: list[Annotated[int, Field(ge=0)]]


class Book(Encoders):
    method: Method
    task: Task
    controller: BeliefWeights | SymbolNetwork | Relay = Field(discriminator="kind")

    @field_validator("task", mode="before")
    @classmethod
    def _parse_task(cls, given: Any) -> Any:
        return parse_task(given, "the codebook's task") if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        task, controller = self.task, self.controller
        if isinstance(task, Rendezvous):
            states, actions = task.cells**task.agents, 5**task.agents
            seen: Any = [[cell + 1 for cell in task.starts]] * task.agents
        else:
            states, actions, seen = len(task.rewards), math.prod(task.actions), task.observations
        if isinstance(controller, Relay):
            fits = [len(table) for table in self.encoders] == [states] and min(self.encoders[0]) >= 0
            fits = fits and len(controller.actions) == self.symbols[0] and max(controller.actions) < actions
        else:
            fits = len(self.encoders) in (1, task.agents) and all(
                0 <= observation < len(table) and table[observation] >= 0
                for table, row in zip(self.encoders * task.agents, seen, strict=False)
                for observation in row
            )
        if isinstance(controller, BeliefWeights):
            fits = fits and isinstance(task, Rendezvous) and len(controller.cost) == 4 * task.cells
            fits = fits and [len(table) - 1 for table in self.encoders] == [len(controller.cost) // 4]
            fits = fits and self.symbols[0] <= MAX_SYMBOLS
        elif isinstance(controller, SymbolNetwork):
            widths = [controller.memory * sum(self.budgets), *map(len, controller.biases)]
            shapes = [(len(rows), *set(map(len, rows))) for rows in controller.weights]
            fits = fits and widths[-1] == actions and shapes == list(zip(widths[1:], widths, strict=False))
        if not fits:
            raise ValueError("the encoders, the task and the controller do not fit together; learn it again")
        return self

    @property
    def budgets(self) -> list[int]:
        """The symbols of each agent."""
        return self.symbols if len(self.symbols) > 1 else self.symbols * self.task.agents

    def plan(self) -> Plan:
        """What `belief.command` runs."""
        assert isinstance(self.task, Rendezvous) and isinstance(self.controller, BeliefWeights)
        plan = make_plan(self.task, self.symbols[0], self.encoders[0])
        plan.curiosity, plan.confidence = self.controller.curiosity, self.controller.confidence
        plan.cost[: len(self.controller.cost)] = self.controller.cost
        return plan


def load_book(path: Path) -> Book:
    return read_codebook(path, Book)
