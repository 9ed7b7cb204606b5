"""What the suites of one `gotl bench control` share: who is compared, how hard, and the results so far."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gotl.policies import load_model, load_policy
from gotl.policies.inference import read_model
from gotl_models.bench.case import Case, Entrant, Source
from gotl_models.bench.cases import PAPER_PLANTS
from gotl_models.bench.report import number
from gotl_models.bench.result import BestOf, Result, Trial, measure
from gotl_models.network.spec import Network
from gotl_models.paper.weights import import_weights
from gotl_models.progress import progress
from gotl_models.sim.jobs import Mapper
from gotl_protocol.errors import GotlError

Grid = dict[str, list[Result]]
"""For each entrant's label, a result for each case."""

_CLUSTER_BATCH = 32


@dataclass
class Bench:
    name: str
    candidate: Entrant
    networks: dict[str, Network]
    authors: Entrant | None = None
    runs: int = 50
    effort: float = 1.0
    cluster: Mapper | None = None
    records: list[tuple[str, Case, str, Result]] = field(default_factory=list)
    _known: dict[Trial, Result] = field(default_factory=dict)

    @property
    def reference(self) -> tuple[str, Entrant]:
        """The paper's policy: its authors' weights if they were given, or else ours by its method."""
        if self.authors is None:
            return "paper-lqg, paper-pid", paper_models(published=True)
        return "authors' weights", self.authors

    def grid(
        self,
        title: str,
        cases: Sequence[Case],
        entrants: Mapping[str, Entrant | BestOf],
        runs: int | None = None,
    ) -> Grid:
        trials = {
            label: [
                Trial(case, who, runs or self.runs, self._effort(case), self._is_rival(who)) for case in cases
            ]
            for label, who in entrants.items()
        }
        new = list({trial: None for row in trials.values() for trial in row if trial not in self._known})
        # One trial keeps the local cores busy, and Ctrl-C then has little to wait for.
        batch = _CLUSTER_BATCH if self.cluster else 1
        labels = {trial: label for label, row in trials.items() for trial in row}
        with progress(title, len(new)) as advance:
            for start in range(0, len(new), batch):
                some = new[start : start + batch]
                self._known.update(zip(some, (self.cluster or map)(measure, some), strict=True))
                for trial in some:
                    print(f"{labels[trial]}, {trial.case.name}: {shown(self._known[trial])}", file=sys.stderr)
                advance(len(some))
        self.records += [(title, t.case, label, self._known[t]) for label, row in trials.items() for t in row]
        return {label: [self._known[trial] for trial in row] for label, row in trials.items()}

    def _effort(self, case: Case) -> float:
        """Under churn the loops of a run share their luck, so tuning needs more runs."""
        return self.effort * (3 if case.churn_s else 1)

    def _is_rival(self, who: Entrant | BestOf) -> bool:
        """The candidate may be a user's class, whose code no cache key covers."""
        return isinstance(who, BestOf) or bool(who.by_group) or who.policy != self.candidate.policy


def source_of(spec: str, case: Case) -> Source:
    """A model's bytes, so that a cluster needs no file and a cache sees a new one; or else the text."""
    return load_policy(spec, case.groups[0].plant).model or spec


def paper_models(published: bool) -> Entrant:
    models = tuple((plant, load_policy(f"paper-{plant}").model or b"") for plant in PAPER_PLANTS)
    return Entrant(by_group=models, published=published)


def read_authors(paths: Sequence[Path]) -> Entrant:
    """Weights for both plants, which their names tell apart: .pth as published, or imported to .onnx."""
    files = [file for path in paths for file in (sorted(path.rglob("*.pth")) if path.is_dir() else [path])]
    models = []
    for plant in PAPER_PLANTS:
        found = [file for file in files if plant in file.name.lower()]
        if len(found) != 1:
            raise GotlError(
                f"--authors needs one .pth file with {plant!r} in its name, and found {len(found)}; "
                "give their folder, or repeat the option for each of the two files"
            )
        model = read_model(found[0]) if found[0].suffix.lower() == ".onnx" else import_weights(found[0])
        load_model(model, str(found[0]))
        models.append((plant, model))
    return Entrant(by_group=tuple(models), published=True)


def shown(result: Result) -> str:
    """The median MSE, and the share of loops that ran away if any did."""
    if 2 * result.runaways > result.loop_runs:
        return "lost"
    share = result.runaways / result.loop_runs
    return number(result.median_mse) + ("" if not share else " (<1%)" if share < 0.01 else f" ({share:.0%})")


SHOWN_NOTE = "In brackets, the share of loops that ran away (MSE over 1,000); 'lost' where most did."


def ratios(top: Sequence[Result], bottom: Sequence[Result]) -> list[float]:
    return [a.median_mse / b.median_mse for a, b in zip(top, bottom, strict=True)]


def geometric_mean(values: Sequence[float]) -> float:
    return float(np.exp(np.log(values).mean()))
