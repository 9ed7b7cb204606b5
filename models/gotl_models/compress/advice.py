"""What a device could run: a model at each size, and plain rules, each with its memory and its error."""

from dataclasses import dataclass
from itertools import product

from gotl.policies import parse_spec
from gotl_models.bench.case import Case, Entrant
from gotl_models.bench.compare import usual_policies
from gotl_models.bench.tuning import KNOBS, Tuning, tune
from gotl_models.compress.ladder import ModelScore, climb, score
from gotl_models.compress.models import Model
from gotl_models.export.footprint import Footprint, footprint
from gotl_models.progress import progress

# On-chip RAM in kB: table I of GO RL TL, and the RE-Mote's chip.
CHIPS = {
    "RW612": 1200,
    "CC355xE": 1000,
    "nRF54H20": 1000,
    "SiWx917Y": 672,
    "RTL8762G": 384,
    "ESP32-S2": 320,
    "ESP32-H2": 320,
    "nRF52840": 256,
    "CC2538": 32,
}

_TUNING_RUNS = 3
_HALF_OCTAVES = range(-2, 5)


@dataclass(frozen=True)
class Option:
    name: str
    entrant: Entrant
    size: Footprint
    score: ModelScore
    model: Model | None = None


def options(model: Model, case: Case, runs: int) -> list[Option]:
    """The model as it is comes first."""
    plant = case.groups[0].plant
    found = [
        Option(each.card.name, Entrant(each.data), footprint(each.mlp, each.card, plant.states), scored, each)
        for each, scored in climb(model, case, runs)
    ]
    rules = [name for name in usual_policies(plant) if name in KNOBS]
    with progress("tuning rules", len(rules)) as advance:
        for name in rules:
            rule = _bare_rule(name, case)
            found.append(
                Option(str(rule.policy), rule, _rule_size(name, plant.states), score(rule, case, runs))
            )
            advance(1)
    return found


def recommend(fitting: list[Option], original: Model, tolerance: float) -> Option:
    """Of those nearly as good as the best, the smallest rule, or else the model that is least changed.

    If the original fits, its smaller forms are left out: among so many, one would beat it by luck.
    """
    if any(option.model is original for option in fitting):
        fitting = [option for option in fitting if option.model is None or option.model is original]
    best = min((option.score for option in fitting), key=lambda scored: scored.rank)
    near = [option for option in fitting if option.score.is_near(best, tolerance)]
    rules = [option for option in near if option.model is None]
    return min(rules, key=lambda option: sum(option.size)) if rules else near[0]


def _bare_rule(name: str, case: Case) -> Entrant:
    """A rule with no guard and no holding, which is all that fits in a few bytes.

    Tuning assumes both, so the settings are searched again around its answer.
    """
    if name == "all":
        return _bare("all,ack_every_ms=1000")
    tuning = Tuning(name, given=(("ack_every_ms", "1000"),), for_use=True)
    _, tuned = parse_spec(str(tune(case, tuning, rough=True).entrant.source(case.groups[0])))
    knob = "every" if name == "rate" else "level"
    gaps = [{"gap": str(int(tuned["gap"]) + more)} for more in (0, 1)] if "gap" in tuned else [{}]
    rules = []
    for notch, gap in product(_HALF_OCTAVES, gaps):
        values = (min(float(part) * 2 ** (notch / 2), 1e9) for part in tuned[knob].split("/"))
        value = "/".join(f"{max(each, knob == 'every'):.3g}" for each in values)
        rules.append(_bare(",".join([name, *map("=".join, (tuned | gap | {knob: value}).items())])))
    return min(rules, key=lambda rule: score(rule, case, _TUNING_RUNS).rank)


def _bare(spec: str) -> Entrant:
    return Entrant(spec, guard=False, hold=False)


def _rule_size(name: str, components: int) -> Footprint:
    """Four bytes for each setting and each value kept. Its few lines of code are not counted."""
    settings = sum(components if knob == "level" else knob != "ack_every_ms" for knob in KNOBS[name])
    kept = (name != "all") + components * (name == "deadband")
    return Footprint(4 * settings, 4 * kept)
