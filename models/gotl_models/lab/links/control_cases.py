"""The control cases: gotl as it ships beside each peer at its best."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, replace

from gotl_models.lab.links.control import ControlScore, ThresholdPeer, Work, gotl_cores, run_gotl, run_peer
from gotl_models.lab.links.peers import SETTINGS, MqttPeer, ZenohPeer
from gotl_models.lab.links.sections import BenchSetup, Measured, Row
from gotl_models.lab.links.tuning import tune
from gotl_models.lab.namespaces import Bottleneck
from gotl_models.network.ip_spec import IpNetwork

_DELAY_MS = 12
_TOLERANCE = 0.15
_ROUNDS, _THOROUGH_ROUNDS = 4, 12
_COLUMNS = {
    "transport": "Transport",
    "settings": "Settings",
    "loops": "Loops",
    "mse": "Median MSE",
    "lost": "Loops lost",
    "age_p95_ms": "Age, 95% (ms)",
    "up_kbit_s": "Up (kbit/s)",
    "down_kbit_s": "Down (kbit/s)",
}

# Each search starts near the best of a wider one, made on other noise.
_SMALL = MqttPeer(small_buffer=True)


async def narrow(bench: BenchSetup) -> list[Measured]:
    starts = [
        ThresholdPeer(_SMALL, False, 2.6),
        ThresholdPeer(_SMALL, True, 1.77),
        ThresholdPeer(ZenohPeer(), False, 2.42),
        ThresholdPeer(ZenohPeer(), True, 1.63),
    ]
    work = Work(Bottleneck(96), 100, bench.seconds, bench.seed)
    return [await _compare(bench, "control", "100 loops on 96 kbit/s", work, starts)]


async def changing(bench: BenchSetup) -> list[Measured]:
    starts = [
        ThresholdPeer(_SMALL, False, 2.9, 4),
        ThresholdPeer(_SMALL, True, 2.04, 3),
        ThresholdPeer(ZenohPeer(), False, 2.68, 3),
        ThresholdPeer(ZenohPeer(), True, 2.04, 2),
    ]
    rate = IpNetwork(schedule=tuple((bench.seconds * 2 / 7, kbit_s) for kbit_s in (384, 48, 160)))
    work = Work(Bottleneck(rate, _DELAY_MS), 40, bench.seconds, bench.seed)
    return [await _compare(bench, "changing", "40 loops on 384, 48 and 160 kbit/s in turn", work, starts)]


async def on_traces(bench: BenchSetup) -> list[Measured]:
    starts = [
        ThresholdPeer(_SMALL, False, 2.6, 3),
        ThresholdPeer(_SMALL, True, 2.0, 3),
        ThresholdPeer(ZenohPeer("tcp", small_buffer=True), False, 2.6, 3),
        ThresholdPeer(ZenohPeer("tcp", small_buffer=True), True, 2.0, 3),
    ]
    cases = []
    for path in bench.traces:
        line = Bottleneck(IpNetwork(trace=str(path), scale=bench.trace_scale), _DELAY_MS)
        title = f"60 loops with a = 1 on {path.name}, at {bench.trace_scale:g} of its rate"
        cases.append(
            _compare(bench, "trace", title, Work(line, 60, bench.seconds, bench.seed, a=1.0), starts)
        )
    return await asyncio.gather(*cases)


async def with_tolerance(bench: BenchSetup) -> list[Measured]:
    starts = [
        ThresholdPeer(_SMALL, False, 3.02),
        ThresholdPeer(_SMALL, True, 2.33),
        ThresholdPeer(_SMALL, True, 2.2, grain=2 * _TOLERANCE),
    ]
    work = Work(Bottleneck(48), 40, bench.seconds, bench.seed)
    title = "Four times the loops on 48 kbit/s, with a tolerance"
    return [await _compare(bench, "tolerance", title, work, starts, 160, "--tolerance", str(_TOLERANCE))]


async def _compare(
    bench: BenchSetup,
    name: str,
    title: str,
    work: Work,
    starts: Sequence[ThresholdPeer],
    loops: int = 0,
    *words: str,
) -> Measured:
    """`words` are for gotl, and `loops` for it and for the peers that round as well."""
    ours = replace(work, loops=loops or work.loops)
    score, rows = await asyncio.gather(
        bench.trials.run(gotl_cores(ours.loops), run_gotl, ours, *words),
        asyncio.gather(*(_tuned_row(bench, ours if start.grain else work, start) for start in starts)),
    )
    settings = f"`{' '.join(words)}`" if words else "defaults"
    first = {"transport": "gotl", "settings": settings, "loops": ours.loops} | asdict(score)
    notes = [f"The search for {row['transport']} had not settled." for row in rows if not row["settled"]]
    return Measured(name, "live", title, _COLUMNS, [first, *rows], notes)


async def _tuned_row(bench: BenchSetup, work: Work, start: ThresholdPeer) -> Row:
    rounds = 0 if bench.quick else _THOROUGH_ROUNDS if bench.thorough else _ROUNDS
    peers = [peer for peer in SETTINGS if bench.thorough and peer.name == start.peer.name]

    async def score(threshold: ThresholdPeer) -> ControlScore:
        return await bench.trials.run(0.03 if threshold.packed else 0.05, run_peer, work, threshold)

    best, tried, settled = await tune(score, start, peers, rounds)
    transport = f"{best.peer.name}, a message a {'tick' if best.packed else 'sample'}" + ", rounded" * bool(
        best.grain
    )
    row = {"transport": transport, "loops": work.loops} | _described(best, tried[best])
    return row | {"settled": settled, "tried": [_described(*each) for each in tried.items()]}


def _described(threshold: ThresholdPeer, score: ControlScore) -> Row:
    return {"settings": f"{threshold.peer}; level {threshold.level:g}, gap {threshold.gap}"} | asdict(score)
