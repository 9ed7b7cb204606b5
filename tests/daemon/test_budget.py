"""`--budget`: months on virtual time, and real daemons with every byte counted on the way."""

import contextlib
import json
import socket
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gotl.policies import load_policy
from gotl.sensor.budget import Month, month_of, read_spending
from gotl_models.lab.latency.relay import FaultyRelay
from gotl_models.lab.latency.witness import value_at
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.session.samples import SampleError
from support import endpoints
from support.daemons import free_port, run_gotl, scrape, wait_for

FEBRUARY_S = datetime(2027, 2, 1, tzinfo=UTC).timestamp()
MB = 1e6


class Metered:
    """A gateway on a monthly budget, whose file is `stored`, and a meter on its link."""

    def __init__(self, wall_s, stored=("", 0), total_bytes=MB):
        self.world, self.stored, self.total_bytes, self.wall_s = (
            endpoints.World(),
            stored,
            total_bytes,
            wall_s,
        )
        self.metered_bytes = 0
        self.world.delays = self._meter
        self.boot()

    def _meter(self, frame, up):
        self.metered_bytes += len(frame) + 28
        return [20.0] * (self.world.random.random() > 0.05)

    def boot(self):
        """Any gateway before it is killed, and has no chance to save."""
        for end in self.world.gateways:
            end.running = False
        policy = load_policy("default")
        self.end = self.world.gateway(policy=NamedPolicy(policy.name, policy.make))
        self.month = Month(self.end.endpoint.budget, self.total_bytes, *self.stored)

    def run(self, seconds, **fields):
        """Return the bytes that passed."""
        before = self.metered_bytes
        for tick in range(4 * seconds):
            wall_s, loops = self.wall_s + self.world.now_ms / 1000, len(self.end.endpoint.intake.sources)
            if (claim := self.month.review(wall_s, loops)) is not None:
                self.stored = self.month.name, claim
                self.month.on_saved(claim)
            with contextlib.suppress(SampleError):
                self.end.offer("signal", **{"value": [value_at(tick + k) for k in range(8)]} | fields)
            self.world.run(250)
        return self.metered_bytes - before


@pytest.fixture(autouse=True)
def seldom_reviewed(monkeypatch):
    monkeypatch.setattr(endpoints, "REVIEW_MS", 250.0)


@pytest.mark.parametrize("total_mb", [5, 200])
def test_a_signal_that_wants_more_is_paced_over_the_month(total_mb):
    site = Metered(FEBRUARY_S, total_bytes=total_mb * MB)
    site.run(600 if total_mb == 5 else 60)  # the handshake is paid off
    seconds = 1200 if total_mb == 5 else 300
    share = site.run(seconds) / (total_mb * MB * seconds / (28 * 86_400))
    assert 0.7 < share < 1.05
    assert site.world.hub.cause("signal", "gw") is None


def test_new_loops_need_not_wait_for_the_pace_to_appear():
    site = Metered(FEBRUARY_S, total_bytes=500 * MB)
    for k in range(300):
        site.end.offer(f"area{k // 30}/tag{k}", value=k + 0.5, tolerance=0.1, periodic=False, poll=False)
    assert site.run(20, value=1) < 66_000
    assert len(site.world.hub.endpoint.slots) == 301


def test_a_flood_of_events_and_crashes_never_exceed_it_and_the_next_month_starts_afresh():
    site = Metered(FEBRUARY_S - 200, ("2027-01", 900_000))
    for _ in range(6):
        site.run(30, goal="event", value=[k / 7 for k in range(200)])
        assert site.stored[1] >= 900_000 + site.metered_bytes
        site.boot()
    assert site.month.is_spent
    assert site.run(15, goal="event", value="x") < 2000
    assert 60_000 < site.metered_bytes <= 100_000
    arrived = len(site.world.hub.arrivals)
    site.run(20, goal="event", value="x")
    assert site.stored[0] == "2027-02" and site.stored[1] < 50_000
    assert len(site.world.hub.arrivals) - arrived > 100  # also those that waited


def test_a_clock_that_was_set_back_begins_no_new_month():
    site = Metered(0.0, ("2027-01", 999_000))
    assert site.run(10) == 0
    assert month_of(datetime(2027, 12, 31, 23, 59, tzinfo=UTC).timestamp()) == ("2027-12", 60)


def test_the_stored_format_opens_and_a_damaged_or_newer_file_is_named(tmp_path):
    assert read_spending(Path(__file__).parents[1] / "formats/budget-1.json") == ("2027-01", 1234567)
    for text, message in (
        ('{"format":2}', "upgrade"),
        ("", "damaged"),
        ('{"format":1,"month":"soon","bytes":1}', "damaged"),
        ('{"format":1,"month":"2027-01","bytes":-1}', "damaged"),
    ):
        (tmp_path / "spent").write_text(text)
        with pytest.raises(GotlError, match=message):
            read_spending(tmp_path / "spent")


def offer_noise(app, seconds):
    for tick in range(50 * seconds):
        lines = ({"loop": f"n{k}", "x": value_at(10 * tick + k), "reply": False} for k in range(10))
        app.write("\n".join(map(json.dumps, lines)).encode())
        time.sleep(0.02)


def test_a_rate_is_kept_and_used(rig):
    with FaultyRelay(int(rig.link.rpartition(":")[2])) as relay:
        receiver = rig.receiver(wait=False)
        sensor = rig.gateway("robot", "--link", relay.url, "--budget", "24kbit/s").wait_up()
        app = sensor.app()
        offer_noise(app, 1)
        began_s, before = time.monotonic(), relay.counts["bytes"]
        offer_noise(app, 2)
        spent, allowed = relay.counts["bytes"] - before, 3000 * (time.monotonic() - began_s)
    assert 0.6 * allowed < spent < allowed + 700  # a frame may begin just before the end
    assert all(loop["delivered"] > 2 for loop in receiver.status()["loops"])
    assert sensor.status()["budget"]["pace_bit_s"] == 24_000


def test_a_monthly_budget_outlives_kill_and_stop_and_says_when_it_is_spent(rig):
    file, port = rig.folder / "spent.json", free_port(socket.SOCK_STREAM)
    file.write_text(json.dumps({"format": 1, "month": month_of(time.time())[0], "bytes": 960_000}))
    event = {"loop": "log", "goal": "event", "value": "x" * 1000, "confirm": True}
    with FaultyRelay(int(rig.link.rpartition(":")[2])) as relay:
        rig.receiver()
        words = ("--link", relay.url, "--budget", "1MB/month", "--budget-file", file, "--metrics", port)
        sensor = rig.gateway("robot", *words)
        for end, wasted_bytes in ((sensor.kill, 7000), (sensor.stop, 8000)):
            app = sensor.app()
            app.ask(event)
            assert app.read()["confirmed"]
            end()
            assert 0 <= read_spending(file)[1] - 960_000 - relay.counts["bytes"] < wasted_bytes
            sensor.start()
        app = sensor.app()
        for count in range(50):
            app.answer(event | {"value": f"{count:1000}"})
        wait_for(lambda: any("is spent" in problem for problem in sensor.status()["problems"]))
        assert relay.counts["bytes"] < 40_000
    assert sensor.status()["budget"]["dearest"][0]["loop"] == "log"
    assert 980_000 < next(each.value for each in scrape(port) if each.name == "gotl_budget_used_bytes") < MB
    assert "1MB/month" in run_gotl("status", "--socket", sensor.socket).stdout
