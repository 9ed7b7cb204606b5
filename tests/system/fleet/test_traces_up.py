"""Traces on their way up, from real daemons to a folder or through a real broker."""

import itertools
import json
import os
import signal
import subprocess
import sys
import zlib

import polars as pl

from gotl.fleet.segments import read_segment
from gotl_models.traces.archive import read_archive
from gotl_models.traces.sources import read_sources
from gotl_models.traces.table import read_table
from gotl_protocol.fleet.batch import BatchBuilder, BatchId, Origin, id_of
from gotl_protocol.records.trace import SensorRow
from support.broker import Fleet
from support.daemons import Rig, run_gotl, wait_for


def feed(sensor, steps):
    app = sensor.app()
    for at in range(0, len(steps), 50):
        some = steps[at : at + 50]
        app.write("\n".join(json.dumps({"step": step, "x": step / 8}) for step in some).encode())
        assert [app.read()["step"] for _ in some] == list(some)
    app.close()


def spool_all(sensor, rows):
    wait_for(lambda: sensor.status()["fleet"]["counters"]["rows_written"] == rows)


def test_both_daemons_record_to_a_folder_that_becomes_one_table(tmp_path):
    with Rig() as rig:
        receiver = rig.receiver("--record-dir", tmp_path / "traces", wait=False)
        own = "--policy", "rate,every=2", "--max-silence", 50, "--limits=-99:,:99", "--budget", "900kbit/s"
        sensor = rig.sensor("--record-dir", tmp_path / "traces", *own).wait_state("up")
        controller, app = receiver.ready().app(), sensor.app()
        admitted = []
        for step in range(60):
            admitted.append(app.ask({"step": step, "x": [step / 7, -1.0], "reference": [1, 2]})["admitted"])
            if admitted[-1]:
                controller.until(step=step)
            controller.write({"loop": 1, "step": step + 1, "u": [step + 0.5]})
        controller.write({"status": True})
        controller.until(role="receiver")
        assert (sensor.stop(), receiver.stop()) == (0, 0)
    assert run_gotl("traces", "import", tmp_path / "traces", "--out", tmp_path / "t.parquet").returncode == 0
    table = read_table(tmp_path / "t.parquet")
    assert table["x"].to_list() == [[step / 7, -1.0] for step in range(60)]
    assert table["admitted"].to_list() == admitted
    assert table["u"].to_list() == [None, *([step + 0.5] for step in range(59))]
    assert table["reference"][5].to_list() == [1, 2] and table["model"][0] == "rate,every=2"
    recorded = {"max_silence": 50, "limits": [[-99, None], [None, 99]], "budget_kbit_s": 900}
    assert list(map(json.loads, table["settings"].unique())) == [recorded]
    sent = table.filter("admitted")
    assert sent["delivered"].all(ignore_nulls=False) and not sent["delay_steps"].has_nulls()


def test_named_loops_reach_the_trainer():
    with Fleet() as fleet:
        trainer = fleet.trainer(wait=False)
        controller = fleet.receiver(*fleet.config("hub")).subscriber("*")
        app = fleet.gateway("robot 7", *fleet.config()).wait_up().app()
        trainer.ready()
        for step in range(5):
            app.ask({"loop": "arm/state", "value": {"mode": "AUTO", "angle": step / 4}})
            controller.until(step=step)
        wait_for(lambda: fleet.view()["counters"]["rows"] == 10)
        table = read_sources([fleet.state])
        assert table.select("gateway", "name", "goal", "x").row(4) == (
            "robot 7",
            "arm/state",
            "monitor",
            [None, 1.0],
        )
        assert json.loads(table["value"][4]) == {"mode": "AUTO", "angle": 1.0}
        assert table["delivered"].all(ignore_nulls=False) and table["frame"][4] > 0
        wait_for(lambda: any(each["loop_count"] == 1 for each in fleet.view()["sites"][0]["daemons"]))
        assert fleet.model("list").returncode == 0


def test_a_daemon_without_a_broker_does_not_load_the_mqtt_library():
    code = "import sys, gotl.cli.extensions, gotl.fleet.recorder; print('aiomqtt' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_every_spooled_sample_is_stored_once_whatever_is_killed_on_the_way():
    with Fleet() as fleet:
        trainer = fleet.trainer(wait=False)
        receiver = fleet.receiver(*fleet.config("hub"), wait=False)
        sensor = fleet.sensor(*fleet.config(policy="all", batch_s=0.05)).wait_state("up")
        trainer.ready()
        feed(sensor, range(500))
        wait_for(lambda: fleet.view()["counters"]["samples"] == 500)

        # As many samples as five minutes at 100 Hz give.
        fleet.broker.kill()
        feed(sensor, range(500, 30_500))
        spool_all(sensor, 30_500)
        spool = sorted(fleet.folder.glob("gw/*/spool/*"))
        assert spool and "broker" in " ".join(sensor.status()["notes"])
        copies = {path: path.read_bytes() for path in spool}
        sensor.kill()
        trainer.kill()
        trainer.start()
        fleet.broker.start()
        sensor.start()
        wait_for(lambda: fleet.view()["counters"]["samples"])
        trainer.kill()
        sensor.kill()
        # As if no receipt had ever come.
        for path, data in copies.items():
            path.write_bytes(data)
        trainer.start()
        sensor.start()
        wait_for(lambda: not any(each.status()["fleet"]["spooled_batches"] for each in (sensor, receiver)))

        assert fleet.view()["counters"]["duplicates"] > 0 and fleet.seen("gw/sensor-1")["gaps"] == 0
        stored = [id_of(batch) for _, _, batch in read_archive(fleet.state / "traces.db")]
        assert len(stored) == len(set(stored))
        table = read_sources([fleet.state])
        assert table["step"].to_list() == list(range(30_500))
        assert table.select((pl.col("x").list.first() == pl.col("step") / 8).all()).item()
        assert table["delay_steps"].count() > 0
        assert not list(fleet.folder.glob("gw/*/spool/*"))


def test_a_frozen_broker_holds_up_no_sample_and_the_spool_keeps_its_size():
    with Fleet() as fleet:
        trainer = fleet.trainer(wait=False)
        fleet.receiver(wait=False)
        sensor = fleet.sensor(*fleet.config(policy="all", keepalive_s=1, spool_mb=0.5)).wait_state("up")
        trainer.ready()
        wait_for(lambda: fleet.seen("gw/sensor-1"))
        fleet.broker.process.send_signal(signal.SIGSTOP)
        app, steps = sensor.app(), itertools.count()
        while not sensor.status()["fleet"]["counters"]["batches_dropped"]:
            for step in itertools.islice(steps, 500):
                assert app.ask({"x": [(step * 0.618 + i) ** 0.5 for i in range(8)]})["step"] == step
        # Only the keepalive can tell: the connection is still open.
        assert "lost the broker" in sensor.wait_event("broker_down")["problem"]
        spool = list(fleet.folder.glob("gw/*/spool/*"))
        assert sum(len(batch) for path in spool for _, batch in read_segment(path)) <= 2**19

        fleet.broker.process.send_signal(signal.SIGCONT)
        wait_for(lambda: not sensor.status()["fleet"]["spooled_batches"])
        app.ask({"x": [0] * 8})
        spool_all(sensor, last := next(steps) + 1)
        wait_for(lambda: read_sources([fleet.state])["step"].max() == last - 1)

        fleet.broker.process.send_signal(signal.SIGSTOP)
        assert sensor.stop() == 0


def test_the_trainer_counts_bad_messages_and_stores_none():
    def batch(x):
        builder = BatchBuilder()
        builder.add(SensorRow(1, 1, 0, 0.0, [x], None, True, "policy", "all"))
        return builder.encode(BatchId(os.urandom(8), 0), Origin("default"), 0.0)

    good, topic = batch(1.0), "gotl/default/up/gw/sensor-1/"
    with Fleet() as fleet:
        fleet.publish((topic + "presence", '{"role": "sensor"}'), retain=True)
        fleet.trainer()
        wait_for(lambda: fleet.seen("gw/sensor-1"))
        bad = [
            b"junk",
            good[:-3],
            batch(float("inf")),
            bytes(300_000),
            good[:18] + zlib.compress(bytes(10**7)),
        ]
        fleet.publish(
            *((topic + "traces", each) for each in [*bad, good[:5] + b"\x03" + good[6:], good, good]),
            (topic + "presence", '{"role": "toaster"}'),
            ("gotl/../up/gw/sensor-1/presence", '{"role": "sensor"}'),
        )
        wait_for(lambda: fleet.view()["refused"] == {"malformed": 5, "oversized": 2, "newer": 1})
        wait_for(lambda: fleet.view()["counters"]["duplicates"] == 1)
        assert len(read_sources([fleet.state])) == 1 and len(fleet.view()["sites"]) == 1
