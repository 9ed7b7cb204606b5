"""The simulated tables of `gotl bench links`."""

import statistics
from dataclasses import replace
from typing import Any

import numpy as np

from gotl_models.bench.case import FIRST_REPORTED_SEED
from gotl_models.lab.links.sections import BenchSetup, Measured, Row
from gotl_models.lab.links.simulated_runs import (
    BY_HAND,
    BY_HAND_ROUNDED,
    MQTT_LIKE,
    PERIOD_MS,
    Load,
    best_threshold,
    by_scaled_error,
    drawn_load,
    gotl,
    score,
    sending_all,
)
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import in_parallel

_RUNS = 5
_DRAWN_LINKS = 50
_TOLERANCE = 0.15
_COMPARED = {"gotl": "gotl", "ratio": "gotl / by hand", "lost": "Lost loops", "queue_ms": "95% queue, ms"}


class Setup(BenchSetup):
    """With what only a process that has the simulator can make of it."""

    def seeds(self, runs: int = _RUNS) -> range:
        first = FIRST_REPORTED_SEED + 1000 * self.seed
        return range(first, first + (1 if self.quick else runs))

    def load(self, loops: int, gateways: int = 1, growth: float = 1.05, **changes: Any) -> Load:
        narrow = load_network("narrow")
        assert isinstance(narrow, IpNetwork)
        return Load(narrow.changed(**changes), loops, gateways, growth, self.seconds)


def congested(setup: Setup) -> Measured:
    loads = {
        "100 loops, 96 kbit/s": setup.load(100),
        "40 loops; 384, 48 and 160 kbit/s": setup.load(40, schedule=[[8, 384], [8, 48], [8, 160]]),
        "4 gateways of 25 loops, 128 kbit/s": setup.load(100, 4, rate_kbit_s=128),
        "6 gateways of 1 loop, 32 kbit/s": setup.load(6, 6, rate_kbit_s=32),
    }
    for trace in setup.traces:
        network = {"trace": str(trace), "scale": setup.trace_scale}
        loads[f"60 loops with a = 1, {trace.name}"] = setup.load(60, 1, 1.0, **network)

    def row(name: str) -> Row:
        found = {"case": name, **_compared(loads[name], setup.seeds(), setup.quick)}
        return (
            found
            if setup.quick
            else found | {"mqtt": best_threshold(loads[name], MQTT_LIKE, setup.seeds()).mse}
        )

    columns = {
        "case": "Case",
        "mqtt": "MQTT-like",
        "by_hand": "By hand",
        "scaled": "Scaled error",
        **_COMPARED,
    }
    return Measured(
        "simulated-congested", "simulated", "Median MSE on full links", columns, in_parallel(row, loads)
    )


def drawn(setup: Setup) -> Measured:
    rng = np.random.default_rng([setup.seed, _DRAWN_LINKS])
    loads = [drawn_load(rng, setup.seconds) for _ in range(3 if setup.quick else _DRAWN_LINKS)]
    found = in_parallel(lambda load: _compared(load, setup.seeds(1), setup.quick), loads)
    links: list[Row] = [
        row
        | {
            "loops": load.loops,
            "gateways": load.gateways,
            "network": load.network.model_dump(exclude_defaults=True),
        }
        for load, row in zip(loads, found, strict=True)
    ]
    groups = {
        "All": links,
        "Full": [link for link in links if link["full"]],
        "Full, with over 10% loss": [x for x in links if x["full"] and x["network"].get("loss", 0) > 0.1],
        "With room": [link for link in links if not link["full"]],
    }
    rows = [_summary(name, group) for name, group in groups.items() if group]
    rows[0]["each"] = links
    columns = {"case": "Links", "count": "How many", "ratio": "gotl / by hand", "worst": "At worst"}
    columns |= {
        "gain": "Scaled error / gotl",
        "lost": "Lost loops",
        "prompt": "With a 95% queue under 100 ms",
    }
    return Measured("simulated-drawn", "simulated", "Links drawn at random; geometric means", columns, rows)


def with_room(setup: Setup) -> Measured:
    loads = {
        "40 loops, 10 Mbit/s": setup.load(40, rate_kbit_s=10_000),
        "40 loops, wifi": Load(_preset("wifi"), 40, seconds=setup.seconds),
        "20 loops with a = 1.01, satellite": Load(_preset("satellite"), 20, 1, 1.01, setup.seconds),
        "40 loops, 10 Mbit/s, 30% loss": setup.load(40, rate_kbit_s=10_000, loss=0.3),
        "1 loop with a = 1.2, 10 Mbit/s, 30% loss": setup.load(1, 1, 1.2, rate_kbit_s=10_000, loss=0.3),
    }
    rows: list[Row] = []
    for name, load in loads.items():
        seeds = setup.seeds(max(_RUNS, 50 // load.loops))
        ours, theirs = (score(load, sender, seeds).mse for sender in (gotl(), sending_all()))
        rows.append({"case": name, "all": theirs, "gotl": ours, "ratio": ours / theirs})
    columns = {"case": "Case", "all": "Sending everything", "gotl": "gotl", "ratio": "Ratio"}
    return Measured("simulated-room", "simulated", "Median MSE on links with room", columns, rows)


def with_tolerance(setup: Setup) -> Measured:
    few, many = setup.load(40, rate_kbit_s=48), setup.load(320, rate_kbit_s=48)
    rows: list[Row] = [
        {"case": "gotl", "loops": 320, "mse": score(many, gotl(_TOLERANCE), setup.seeds()).mse}
    ]
    if not setup.quick:
        rows.append(
            {"case": "MQTT-like", "loops": 40, "mse": best_threshold(few, MQTT_LIKE, setup.seeds()).mse}
        )
        rounded = best_threshold(many, BY_HAND_ROUNDED, setup.seeds()).mse
        rows.append({"case": "By hand, at 2 bytes a sample", "loops": 320, "mse": rounded})
    title = f"48 kbit/s, where gotl has a tolerance of {_TOLERANCE}"
    return Measured(
        "simulated-tolerance", "simulated", title, {"case": "", "loops": "Loops", "mse": "Median MSE"}, rows
    )


def sharing(setup: Setup) -> Measured:
    rows: list[Row] = []
    for kbit_s, buffer_bytes, loops in ((128, 16_000, 40), (500, 8000, 200), (1000, 100_000, 400)):
        line = setup.load(loops, 1, 1.0, rate_kbit_s=kbit_s, buffer_bytes=buffer_bytes)
        line = replace(line, seconds=2 * setup.seconds)
        row: Row = {"case": f"{kbit_s:,} kbit/s, {buffer_bytes // 1000} kB, {loops} loops"}
        for key, at_s in (("together", 0.0), ("tcp_later", line.seconds / 7)):
            shared = replace(line, network=line.network.changed(bulk_flows=1, bulk_at_s=at_s))
            sent = [run.traffic["sent_bytes"].sum() for run in score(shared, gotl(), setup.seeds(3)).runs]
            row[key] = float(np.mean(sent)) / (line.seconds * 6 / 7) / (125 * kbit_s / 2)
        pairs = [
            run.traffic["sent_bytes"] for run in score(replace(line, gateways=2), gotl(), setup.seeds(3)).runs
        ]
        rows.append(row | {"gateways": max(float(pair.max() / pair.min()) for pair in pairs)})
    columns = {"case": "Line", "together": "Started together", "tcp_later": "TCP came later"}
    columns["gateways"] = "Two gateways, larger / smaller"
    title = "What gotl sends beside a TCP upload, in equal shares; and two gateways' bytes in the worst run"
    return Measured("simulated-sharing", "simulated", title, columns, rows)


def upsets(setup: Setup) -> Measured:
    rows: list[Row] = []
    for name, kbit_s in (("Full", 96), ("With room", 10_000)):
        line = setup.load(60, 1, 1.0, rate_kbit_s=kbit_s)
        row: Row = {"case": name}
        lengths_s = (1,) if setup.quick else (0.3, 1, 20, 60)
        row["blackout_ms"] = max(_recovery_ms(line, length_s, setup.seeds()[0]) for length_s in lengths_s)
        long = replace(line, seconds=10 * setup.seconds)

        def late_mse(load: Load) -> float:
            return score(load, gotl(), setup.seeds(1), load.seconds / 2).mse

        row["drift"] = max(late_mse(replace(long, drift_ppm=ppm)) for ppm in (-200, 200)) / late_mse(long)
        rerouted = replace(line, network=line.network.changed(reroute_at_s=line.seconds / 4, reroute_ms=40))
        always = replace(line, network=line.network.changed(delay_ms=line.network.delay_ms + 40))
        rows.append(row | {"route": late_mse(rerouted) / late_mse(always)})
    columns = {
        "case": "Link",
        "blackout_ms": "Rate back after a blackout, ms",
        "drift": "MSE with drift / without",
    }
    columns["route"] = "MSE after the route grew / on that route all along"
    return Measured(
        "simulated-upsets", "simulated", "Blackouts, 200 ppm of drift and 40 ms more each way", columns, rows
    )


TABLES = (congested, drawn, with_room, with_tolerance, sharing, upsets)


def _preset(name: str) -> IpNetwork:
    network = load_network(name)
    assert isinstance(network, IpNetwork)
    return network


def _compared(load: Load, seeds: range, quick: bool) -> Row:
    ours = score(load, gotl(), seeds)
    row: Row = {"gotl": ours.mse, "lost": ours.lost, "queue_ms": ours.queue_ms}
    row["scaled"] = score(load, by_scaled_error(), seeds).mse
    row["full"] = any(run.tally["sent"].sum() < 0.95 * run.tally["steps"].sum() for run in ours.runs)
    if not quick:
        row["by_hand"] = best_threshold(load, BY_HAND, seeds).mse
        row["ratio"] = ours.mse / row["by_hand"]
    return row


def _summary(name: str, links: list[Row]) -> Row:
    ratios = [link["ratio"] for link in links if "ratio" in link]
    return {
        "case": name,
        "count": len(links),
        "ratio": statistics.geometric_mean(ratios) if ratios else None,
        "worst": max(ratios, default=None),
        "gain": statistics.geometric_mean(link["scaled"] / link["gotl"] for link in links),
        "lost": sum(link["lost"] for link in links),
        "prompt": sum(link["queue_ms"] <= 100 for link in links),
    }


def _recovery_ms(load: Load, length_s: float, seed: int) -> float:
    """From the blackout's end until ten ticks in a row deliver 80% of the samples that ten did before it."""
    at_s = 5.0
    network = load.network.changed(blackout_at_s=at_s, blackout_s=length_s)
    logs = replace(load, network=network, seconds=at_s + length_s + 5).scenario(gotl()).log(seed)
    time_ms, delivered = logs[0]["time_ms"], np.sum([rows["delay_steps"] > 0 for rows in logs], axis=0)
    usual = delivered[(time_ms > 2000) & (time_ms < 1000 * at_s - PERIOD_MS)].mean()
    ahead = np.convolve(delivered, np.ones(10) / 10, "valid")
    after_ms = time_ms[: len(ahead)] - 1000 * (at_s + length_s) + 9 * PERIOD_MS
    return float(min(after_ms[(after_ms > 0) & (ahead >= 0.8 * usual)], default=np.inf))
