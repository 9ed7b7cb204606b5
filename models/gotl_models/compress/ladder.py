"""A model at every size, each with its simulated error."""

from dataclasses import dataclass, replace

import numpy as np

from gotl.policies import load_model
from gotl_models.bench.case import FIRST_TUNING_SEED, Case, Entrant
from gotl_models.bench.compare import count_lost
from gotl_models.compress.models import Model
from gotl_models.compress.shrink import quantise, truncate
from gotl_models.export.parts import deciding_part
from gotl_models.mlp import Floats, Mlp, to_onnx
from gotl_models.network.channel import MAX_LOOPS
from gotl_models.progress import progress
from gotl_models.sim.brains import GLIMPSE_EVERY, new_workspace
from gotl_models.sim.scenario import Sender
from gotl_protocol.policies.card import model_id

_FEWEST_UNITS = 3
_STATES_PER_LOAD = 4000
_STATES_SEED = FIRST_TUNING_SEED + 500_000


@dataclass(frozen=True)
class ModelScore:
    median_mse: float
    p95_mse: float
    lost_loops: int

    def is_near(self, best: "ModelScore", tolerance: float) -> bool:
        """The tail is noisier than the median, so it gets twice the room."""
        return (
            self.lost_loops <= best.lost_loops
            and self.median_mse <= best.median_mse * (1 + tolerance)
            and self.p95_mse <= best.p95_mse * (1 + 2 * tolerance)
        )

    @property
    def rank(self) -> tuple[int, float]:
        return self.lost_loops, self.median_mse


def score(entrant: Entrant, case: Case, runs: int, first_seed: int = FIRST_TUNING_SEED) -> ModelScore:
    scores = entrant.scenario(case).scores(range(first_seed, first_seed + runs))
    lost = count_lost(scores, case.groups[0].plant)
    return ModelScore(scores.median_mse, float(np.percentile(scores.mse, 95)), lost)


def climb(model: Model, case: Case, runs: int) -> list[tuple[Model, ModelScore]]:
    """The model as it is, and then at each width with floats and with 8 bits. All meet the same noise."""
    states, shares = _states(model, case), _shares(deciding_part(model.mlp))
    rungs = []
    with progress("compressing", len(shares)) as advance:
        for share in shares:
            narrow = model if share == 1 else _derived(model, truncate(model.mlp, share, states), case)
            both = [narrow]
            if narrow.bits > 8:
                both.append(_derived(model, quantise(narrow.mlp, states), case))
            rungs += [(each, score(Entrant(each.data), case, runs)) for each in both]
            advance(1)
    return rungs


def _shares(mlp: Mlp) -> list[float]:
    widest = max(mlp.widths[1:-1], default=0)
    shares = (0.75, *(0.5**i for i in range(1, 11)))
    return [1, *(share for share in shares if share * widest >= _FEWEST_UNITS)]


def _derived(parent: Model, mlp: Mlp, case: Case) -> Model:
    shape = Model(b"", parent.card, mlp)
    origin = {"compressed_from": model_id(parent.data), "plant": case.groups[0].name, "loops": case.loops}
    # The parent's scores are not this model's, so they are left behind.
    changes = {"name": f"{parent.card.name}-{shape.hidden}-{shape.bits}bit", "training": origin}
    card = parent.card.model_copy(update=changes)
    return Model(to_onnx(mlp, card), card, mlp)


def _states(model: Model, case: Case) -> Floats:
    """Inputs that the model meets in closed loop: alone, at the given load and at twice that."""
    sender, (group,), found = Sender(load_model(model.data, model.card.name)), case.groups, []
    for loops in sorted({1, group.loops, min(2 * group.loops, MAX_LOOPS)}):
        seconds = GLIMPSE_EVERY * _STATES_PER_LOAD / loops * group.plant.period_ms / 1000
        load = replace(case, groups=(replace(group, loops=loops),), seconds=seconds, warmup_s=0.0)
        scenario = load.scenario(sender)
        work = new_workspace(scenario.weights, _STATES_PER_LOAD)
        scenario.tally(_STATES_SEED, work)
        found.append(work.glimpses[np.isfinite(work.glimpses[:, 0]), : model.mlp.widths[0]])
    return np.concatenate(found)
