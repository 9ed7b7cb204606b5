"""What a budget buys, with the real endpoints on virtual time."""

import math
import random
import statistics

import pytest

from support.endpoints import World, default_policy

UDP_BYTES = 28


class Replay:
    """Rows of exact values under a budget. `errors` has a row for each, taken just before the next."""

    def __init__(self, bytes_per_s, period_ms=20):
        self.world, self.period_ms, self.errors = World(delay_ms=0.5), period_ms, []
        self.gateway = self.world.gateway(policy=default_policy())
        self.gateway.endpoint.budget.bytes_per_ms = bytes_per_s / 1000
        self.world.run(2000)

    def play(self, rows):
        slots = self.world.hub.endpoint.slots
        for row in rows:
            for tag, value in enumerate(row):
                self.gateway.offer(f"t{tag}", poll=False, value=value)
            self.gateway.poll()
            self.world.run(self.period_ms)
            copies = (slots.get(("gw", f"t{tag}")) for tag in range(len(row)))
            held = [slot.last.value if slot and slot.last else math.inf for slot in copies]
            self.errors.append([abs(copy - value) for copy, value in zip(held, row, strict=True)])
        return self

    def spent(self, *ends):
        ends = ends or (self.gateway, self.world.hub)
        return sorted((time_ms, len(frame) + UDP_BYTES) for end in ends for time_ms, frame in end.sent)


def waves(count, tags, speed=lambda tick: 1.0):
    noise, phase, rows = random.Random(1), 0.0, []
    for tick in range(count):
        phase += speed(tick) / 40
        rows.append(
            [round(math.sin(phase * (1 + tag / 7) + tag) + noise.gauss(0, 0.002), 4) for tag in range(tags)]
        )
    return rows


def deadband(rows, band):
    """Its errors, and its bytes on MQTT: a segment and its ACK, and 9 for a float32 on a short topic."""
    held, errors, size_bytes = rows[0], [], 0
    for row in rows:
        due = [abs(value - copy) > band for value, copy in zip(row, held, strict=True)]
        held = [value if goes else copy for value, copy, goes in zip(row, held, due, strict=True)]
        errors.append([abs(value - copy) for value, copy in zip(row, held, strict=True)])
        size_bytes += 104 * any(due) + 9 * sum(due)
    return errors, size_bytes


def rms(errors):
    return math.sqrt(statistics.fmean(error**2 for row in errors for error in row))


def worst(errors):
    return max(map(max, errors))


@pytest.mark.parametrize(("tags", "period_ms"), [(3, 20), (12, 100)])
def test_smooth_signals_have_under_half_the_error_of_a_deadband_with_as_many_bytes(tags, period_ms):
    rows = waves(1200, tags)
    theirs, size_bytes = deadband(rows, 0.3)
    replay = Replay(size_bytes / len(rows) * 1000 / period_ms, period_ms).play(rows)
    assert rms(replay.errors[200:]) < 0.5 * rms(theirs[200:])
    assert worst(replay.errors[200:]) < worst(theirs[200:])
    assert sum(size for time_ms, size in replay.spent(replay.world.hub) if time_ms > 6000) < 0.06 * size_bytes


def test_a_burst_is_paid_from_calm_times_and_no_stretch_of_time_is_overspent():
    rows = waves(1500, 3, lambda tick: 5.0 if tick % 500 > 450 else 0.3)
    replay = Replay(600).play(rows)
    spent = replay.spent()
    assert sum(size for time_ms, size in spent if time_ms > 31_000) > 2 * 600
    total, least_over = 0, 0.0
    for time_ms, size in spent:
        least_over = min(least_over, total - 0.6 * time_ms)
        total += size
        assert total <= 0.6 * (time_ms + 1000)
        assert total - 0.6 * time_ms - least_over <= 0.6 * 5000


def test_a_budget_with_room_withholds_nothing():
    replay = Replay(3600).play(waves(500, 3))
    assert worst(replay.errors[50:]) == 0


def test_one_wild_reading_does_not_silence_its_signal():
    rows = waves(1000, 3)
    plain = Replay(600).play(rows).errors[600:]
    rows[300][0] = 1e12
    assert rms(Replay(600).play(rows).errors[600:]) < 1.3 * rms(plain)


def test_the_value_at_which_a_slow_signal_ends_arrives_though_it_is_not_worth_a_frame():
    replay = Replay(20, 1000).play(waves(200, 1))
    replay.gateway.offer("t0", value=0.5, periodic=False)
    replay.world.run_until(lambda: replay.world.hub.values("t0")[-1] == 0.5)
    replay.gateway.offer("t0", value=0.501)
    assert replay.world.run_until(lambda: replay.world.hub.values("t0")[-1] == 0.501) > 1000


def test_a_lost_jump_is_repaired_at_once_while_other_signals_keep_the_frames_coming():
    rows = waves(600, 3)
    replay = Replay(1000).play(rows[:500])
    replay.world.lose(1.0)
    replay.play([[rows[500][0] + 50, *rows[500][1:]]])
    replay.world.lose(0.0, 0.5)
    replay.play([rows[500][0] + 50, *row[1:]] for row in rows[501:506])
    assert replay.errors[-6][0] > 40 and replay.errors[-1][0] == 0


def test_a_backlog_of_states_goes_in_full_frames():
    replay = Replay(2500).play([[0.0] * 100] * 150)
    before = len(replay.gateway.sent)
    for _ in range(4):
        for tag in range(100):
            replay.gateway.offer(f"t{tag}", poll=False, value=f"mode {replay.world.random.random()}")
    replay.world.run_until(lambda: len(replay.world.hub.values("t99")) == 5, 20_000)
    assert len(replay.gateway.sent) - before < 400 / 5
