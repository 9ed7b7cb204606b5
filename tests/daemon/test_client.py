"""The Python client."""

import asyncio
import subprocess
import sys
import time

import numpy as np
import pytest
import uvloop

import gotl
from support.daemons import PATIENCE_S, wait_for
from support.manual import code_blocks


def test_the_blocking_clients(pair):
    receiver, sensor = pair
    with (
        gotl.Sensor(sensor.socket, 1, timeout_s=PATIENCE_S) as app,
        gotl.Receiver(receiver.socket, [1]) as inbox,
    ):
        assert (inbox.latest(1), inbox.receive(0), inbox.is_stale(1)) == (None, None, True)
        assert app.send(np.array([[1, 2]], dtype=np.int32).T, np.int64(7)) == (7, True, "policy")
        with pytest.raises(gotl.Refused, match="finite"):
            app.send([1, float("inf")])
        app.send((3, 4), reference=[0, 1])
        assert [(sample.step, sample.x) for sample, _ in zip(inbox, range(1), strict=False)] == [(7, [1, 2])]
        wait_for(lambda: inbox.latest(1).step == 8)
        age_ms = inbox.latest(1).age_ms
        time.sleep(0.05)
        assert inbox.latest(1).age_ms >= age_ms + 50
        inbox.report(1, 9, 0.5)
        inbox.report(1, -1, 0.5)
        with pytest.raises(gotl.Refused, match="step"):
            list(inbox)


async def test_the_asyncio_clients(pair):
    receiver, sensor = pair
    app, inbox = (
        gotl.AsyncSensor(sensor.socket, 2, timeout_s=PATIENCE_S),
        gotl.AsyncReceiver(receiver.socket, [2]),
    )
    async with app, inbox:
        waiting = asyncio.create_task(inbox.receive())
        await app.send(-1)
        assert (await waiting).x == [-1]
        replies = await asyncio.gather(*(app.send(step, step) for step in range(1, 9)))
        assert [reply.step for reply in replies] == list(range(1, 9))
        async for sample in inbox:
            if sample.step == 8:
                break
        waiting = asyncio.create_task(inbox.receive())
        await asyncio.sleep(0)
    with pytest.raises(gotl.DaemonError):
        await waiting


def test_an_asyncio_client_outlasts_its_event_loop(pair):
    with gotl.AsyncSensor(pair[1].socket, 2, timeout_s=PATIENCE_S) as app:
        for step, run in enumerate((asyncio.run, uvloop.run, asyncio.run), 100):
            assert run(app.send(1, step)).step == step
            assert run(app.receive(0.01)) is None


def test_a_client_fails_safe_and_reconnects(rig):
    receiver, sensor = rig.pair("--policy", "all")
    with gotl.Sensor(sensor.socket, timeout_s=PATIENCE_S) as app, gotl.Receiver(receiver.socket) as inbox:
        app.send(1, periodic=False)
        wait_for(lambda: not inbox.is_stale(1))
        receiver.kill()
        assert inbox.is_stale(1)
        with pytest.raises(gotl.DaemonError, match="no daemon"):
            inbox.latest(1)
        receiver.start()
        wait_for(lambda: not inbox.is_stale(1))
        assert inbox.latest(1).x == [1]


def test_the_manuals_example_runs(rig, monkeypatch):
    for daemon, name in zip(rig.pair("--policy", "all"), ("receiver.sock", "sensor.sock"), strict=True):
        (rig.folder / name).symlink_to(daemon.socket)
    [example] = [block for block in code_blocks("reference/apps.md", "python") if "Predictor" in block]
    monkeypatch.chdir(rig.folder)
    names = {}
    exec(example, names)
    assert names["reply"] == (0, True, "policy")


def test_the_client_imports_nothing_heavy():
    code = (
        "import gotl, sys; gotl.Sensor; print({'numpy', 'pydantic', 'asyncio', 'typer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_client_leaves_the_environment_alone():
    code = "import os; was = dict(os.environ); import gotl; gotl.Sensor, gotl.Predictor; print(os.environ == was)"
    assert subprocess.check_output([sys.executable, "-c", code], env={}, text=True) == "True\n"
