"""Probation, rollouts and drift, on virtual time."""

import asyncio
import time

import pytest

from gotl.plants.spec import load_plant
from gotl.policies import load_policy
from gotl.runtime.tasks import first_of
from gotl_models.fleet import work
from gotl_models.fleet.config import TrainerConfig
from gotl_models.fleet.learner import Learner, has_drifted
from gotl_models.fleet.registry import Registry
from gotl_models.fleet.site import Errors, Retrained, Site, SiteRecord
from gotl_models.lab.demo.fleet import constant_model
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_models.sim.traces import simulated_traces
from gotl_models.traces.archive import Archive
from gotl_models.traces.table import SCHEMA
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import BatchBuilder, BatchId, Origin
from gotl_protocol.fleet.messages import Presence
from gotl_protocol.fleet.probation import ErrorWatch
from gotl_protocol.fleet.topics import Address
from gotl_protocol.records.trace import Arrival, SensorRow
from support.probation_trials import PROBATION_SAMPLES, SILENT, blocks, probation, scaled

TESTBED = load_network("testbed")


@pytest.mark.parametrize("policy", ["default", "paper-lqg"])
def test_probation_bears_ordinary_noise_and_soon_ends_a_harmful_model(policy):
    usual, silent = (list(blocks(each, "lqg", 5, TESTBED, range(500, 508))) for each in (policy, SILENT))
    assert sum(probation(run, run) is not None for run in usual) <= 2
    took = sorted(probation(*pair) for pair in zip(usual, silent, strict=True))
    assert took[len(took) // 2] <= 350 and took[-1] <= PROBATION_SAMPLES / 4
    assert [probation(run, scaled(run, 3)) for run in usual].count(None) <= len(usual) / 5


@pytest.mark.parametrize(
    ("judge_error", "error", "loss", "fault"),
    [(True, 1.0, 0.5, "loss rose from 10% to 50%"), (True, 1e6, 0.1, "ran away"), (False, 1e6, 0.1, "")],
)
def test_probation_judges_loss_and_the_error_of_control_loops(judge_error, error, loss, fault):
    watch = ErrorWatch()
    while not watch.has_baseline:
        watch.observe(10, 10.0, 0.1)
    watch.begin_trial(judge_error)
    for _ in range(10):
        watch.observe(25, 25 * error, loss)
    assert fault in watch.fault and watch.has_passed(250) == (not fault)


def test_a_fast_loop_cannot_finish_its_probation_before_the_evidence_is_in():
    watch = ErrorWatch()
    while not watch.has_baseline:
        watch.observe(500, 500.0, 0.0)
    watch.begin_trial(judge_error=True)
    while not watch.fault:
        assert not watch.has_passed(3000)
        watch.observe(500, 500 * 20.0, 0.0)


class Sensors:
    def __init__(self, count):
        self.site = Site("default", SiteRecord(), lambda event, **_: None)
        self.names = [f"gw{i:02}/sensor-1" for i in range(count)]
        self.say(self.names, "steady")

    def say(self, names, stage):
        for name in names:
            release = self.site.record.order.release_for(name)
            facts = {
                "rollout": release and release.rollout,
                "stage": stage,
                "reason": "worse" * (stage == "rolled_back"),
            }
            self.site.hear(
                name, Presence(online=True, role="sensor", takes_models=True, sampling=True, **facts), 0
            )
        self.site.review(0)

    def promote(self, digit):
        number = self.site.add(digit * 64, "m", None, "", 0).number
        canaries = self.site.choose_canaries([], 0.1, 0)
        self.site.promote(number, canaries, 500, 0)
        return canaries

    def states(self):
        return [version.state for version in self.site.record.versions]


def test_the_fleet_waits_for_every_canary():
    sensors = Sensors(20)
    first, second = sensors.promote("a")
    sensors.site.review(0)
    sensors.say([first], "steady")
    sensors.say([second], "probation")
    assert sensors.site.record.order.fleet is None
    with pytest.raises(GotlError, match="still with its canaries"):
        sensors.promote("b")
    sensors.say([second], "steady")
    assert sensors.states() == ["fleet", "offered"]


def test_a_third_of_the_fleet_going_back_takes_the_rest_along_even_after_a_restart():
    sensors = Sensors(9)
    for digit in "ab":
        sensors.say(sensors.promote(digit), "steady")
    serial = sensors.site.record.order.serial
    sensors.site = Site("default", sensors.site.record, lambda event, **_: None)
    sensors.say(sensors.names[1:3], "rolled_back")
    assert sensors.states() == ["retired", "fleet"]
    sensors.say(sensors.names[3:4], "rolled_back")
    assert sensors.states() == ["fleet", "rolled_back"]
    assert sensors.site.record.order.serial > serial and sensors.site.record.order.fleet.version == 1


def test_a_disk_that_fails_stops_a_promotion_but_no_rollback(tmp_path):
    registry = Registry(TrainerConfig(broker="mqtt://localhost", state_dir=tmp_path), lambda event, **_: None)
    site = Sensors(1).site
    site.hear("gw00/sensor-1", site.daemons["gw00/sensor-1"], time.time())
    registry.promote(site, registry.add(site, load_policy("default")).number)
    (tmp_path / "sites").rename(tmp_path / "away")
    site.roll_back("worse", time.time())
    registry.save(site)
    with pytest.raises(GotlError, match="no rollout starts"):
        registry.promote(site, 1)
    assert site.record.order.canary is None
    (tmp_path / "away").rename(tmp_path / "sites")
    registry.save(site)
    assert not registry.unsaved and "rolled_back" in (tmp_path / "sites/default.json").read_text()


def test_no_rollout_starts_without_its_canaries():
    site = Sensors(2).site
    with pytest.raises(GotlError, match="no sensor"):
        site.choose_canaries([], 0.1, 1000)
    site.hear("gw01/sensor-1", Presence(role="sensor"), 0)
    with pytest.raises(GotlError, match="none of the canaries gw01/sensor-1"):
        site.choose_canaries(["gw01"], 0.1, 0)


@pytest.mark.parametrize(
    ("change", "drifted"), [({}, False), ({"loss": 0.15}, True), ({"delay_ms": 10}, True)]
)
def test_drift_is_noticed_in_stored_traces(tmp_path, change, drifted):
    loop = LoopSpec(load_plant("lqg"), Sender(load_policy("threshold,level=3")))
    table = simulated_traces(Scenario(TESTBED.changed(**change), [loop] * 4, seconds=60), [1])
    archive = Archive(tmp_path / "traces.db", 10**8)
    for seq, rows in enumerate(rows for own in table.partition_by("loop") for rows in own.iter_slices(500)):
        builder = BatchBuilder()
        for row in rows.select(list(SCHEMA)[:15]).drop("run", "u").iter_rows(named=True):
            if delay_steps := row.pop("delay_steps"):
                age_ms = 10.0 * delay_steps - 5
                builder.add(Arrival(row["loop"], 1, row["step"], row["time_ms"] + age_ms, [], age_ms, 25))
            builder.add(SensorRow(run=1, **row))
        batch_id = BatchId(b"sensor-%d" % row["loop"], seq)
        archive.add(
            [(Address("default", "gw", "sensor-1"), batch_id, builder.encode(batch_id, Origin(""), 0.0))]
        )
    newest_id, errors = work.check(tmp_path / "traces.db", "default", 0, TESTBED.model_dump(), True)
    assert has_drifted(errors, Errors()) == drifted
    assert work.check(tmp_path / "traces.db", "default", newest_id, TESTBED.model_dump(), False) is None


def retrained(better=False, undecided=False):
    return "train", Retrained(constant_model("m", True), 1.5, better, undecided, "in words")


def checked(newest_id, error):
    return "check", (newest_id, Errors(delivery=error))


REFITTED = "refit", (TESTBED.model_dump(), Errors(delivery=0.18))


async def learn(folder, script, auto_promote=False):
    """Check that the learner asks for just these results. Return its record, events, and where it read from."""
    config = TrainerConfig(broker="mqtt://localhost", state_dir=folder, auto_promote=auto_promote)
    registry = Registry(config, lambda event, **_: None)
    presence = Presence(online=True, role="sensor", loops=[1], policy="all", sampling=True)
    registry.site("default").hear("gw/sensor-1", presence, time.time())
    calls, events, done = [], [], asyncio.Event()

    class Scripted(Learner):
        async def _in_child(self, function, site, after_id, *arguments):
            if len(calls) == len(script):
                done.set()
                await asyncio.Future()
            calls.append((function, after_id))
            return script[len(calls) - 1][1]

    def report(event, **fields):
        events.append({"event": event, **fields})

    await first_of(
        Scripted(config.model_copy(update={"check_s": 0.001}), registry, report, 0).run(), done.wait()
    )
    assert [function for function, _ in calls] == [function for function, _ in script]
    read_from = [after_id for function, after_id in calls if function != "check"]
    return Registry(config, print).sites["default"].record, events, read_from


@pytest.mark.parametrize(
    ("better", "auto_promote", "states"),
    [(False, True, []), (True, False, ["offered"]), (True, True, ["canary"])],
)
async def test_only_a_lasting_change_retrains_and_only_a_better_model_is_offered(
    tmp_path, better, auto_promote, states
):
    script = [*map(checked, range(4), (0.2, 0.0, 0.2, 0.2)), REFITTED, retrained(better)]
    # The fit's own error is no drift.
    stored, _, _ = await learn(tmp_path, script + [checked(9, 0.2)] * 3, auto_promote)
    assert [version.state for version in stored.versions] == states and stored.train_after_id is None


@pytest.mark.parametrize("better_at_last", [False, True])
async def test_an_open_verdict_gets_two_more_tries_on_all_the_traces_since_the_change(
    tmp_path, better_at_last
):
    script = [checked(1, 0.2)]
    for newest_id, better in enumerate((False, False, better_at_last), 2):
        script += [checked(newest_id, 0.2), REFITTED, retrained(better, undecided=not better)]
    stored, events, read_from = await learn(tmp_path, script + [checked(9, 0.2)] * 3)
    assert read_from == [1] * 6 and len(stored.versions) == better_at_last
    again = [event["tries_again"] for event in events if event["event"] == "model_discarded"]
    assert again == [True, True, False][: 3 - better_at_last]


async def test_a_second_change_leaves_the_traces_of_an_open_verdict_behind(tmp_path):
    script = [checked(1, 0.2), checked(2, 0.2), REFITTED, retrained(undecided=True)]
    script += [checked(3, 0.5), checked(4, 0.5), REFITTED, retrained(), checked(5, 0.2)]
    assert (await learn(tmp_path, script))[2] == [1, 1, 3, 3]


def test_a_gateway_cannot_make_the_trainer_load_a_class_or_a_file():
    assert work.find_policy("threshold,level=3", []).card is None
    assert work.find_policy(load_policy("paper-pid").name, []).card is not None
    for name in ("os:getpid", "all,x.onnx"):
        with pytest.raises(GotlError, match="cannot be simulated"):
            work.find_policy(name, [])
