"""Batches, spools, the archive and the join, with no process and no clock."""

import itertools
import json
import math
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gotl.fleet.keys import read_public_key
from gotl.fleet.segments import SegmentLog, read_segment
from gotl.fleet.spool import Spool
from gotl.fleet.store import ModelStore
from gotl_models.fleet.config import TrainerConfig
from gotl_models.fleet.registry import Registry
from gotl_models.network.sends import sends_of
from gotl_models.traces import recordings
from gotl_models.traces.archive import Archive, read_archive
from gotl_models.traces.recordings import join_batches
from gotl_models.traces.sources import read_sources
from gotl_models.traces.table import read_table, signals_of, write_table
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import BatchBuilder, BatchId, Origin, id_of, open_batch, renamed
from gotl_protocol.fleet.messages import BadMessage, Order, open_signed
from gotl_protocol.fleet.topics import Address, order_topic
from gotl_protocol.records.trace import Arrival, Control, SensorRow

SAMPLES = Path(__file__).parents[2] / "formats/fleet-1"
GATEWAY = Address("default", "gw", "sensor-1")


def sample(step, loop=1, run=7, start_ms=0.0, x=(1.5,), **fate):
    return SensorRow(loop, run, step, start_ms + 10.0 * step, x, None, True, "policy", "m", 25, False, **fate)


def batch(rows, boot=b"sensor-1", seq=0, epoch_ms=0.0, gateway=None):
    builder = BatchBuilder()
    assert all(map(builder.add, rows))
    return builder.encode(BatchId(boot, seq), Origin("default", gateway, "ip"), epoch_ms)


def joined(*batches):
    return join_batches(((None, each) for each in batches), "test")


def filler(seq, size=10_000):
    return renamed(bytes(18) + os.urandom(size), BatchId(b"sensor-1", seq))


def test_the_receiver_settles_delivery_only_where_its_record_has_no_gap():
    def arrivals(seq, *steps):
        return batch(
            [Arrival(1, 7, step, 10.0 * step + 12, [1.5], 12.0, 25) for step in steps], b"receiver", seq
        )

    table = joined(batch(map(sample, range(8))), arrivals(0, 0, 2), arrivals(1, 4), arrivals(3, 6))
    assert table["delivered"].to_list() == [True, False, True, False, True, None, True, None]
    assert table["delay_steps"].to_list() == [2, None] * 4


def test_loops_line_up_on_the_receivers_clock_and_a_clock_step_tears_nothing():
    hour_ms = 3.6e6
    table = joined(
        *(batch([sample(step)], seq=step, epoch_ms=hour_ms * (step == 2)) for step in range(3)),
        batch([sample(step, loop=2) for step in range(3)], b"sensor-2", epoch_ms=24 * hour_ms),
        batch([Arrival(loop, 7, 1, 500.0 + loop, [1.5], 5.0, 25) for loop in (1, 2)], b"receiver"),
    )
    assert table["time_ms"].to_list() == [0, 10, 20, 1, 11, 21] and table["run"].n_unique() == 1


def test_a_restart_of_one_loop_begins_a_new_run_and_copies_count_once():
    steady = batch([sample(step, loop=2) for step in range(10)], b"sensor-2")
    again = [sample(step, run=8, start_ms=50.0, x=(1.0, 2.0)) for step in range(5)]
    table = joined(batch([*map(sample, range(5)), *again]), steady, steady)
    assert [len(run) for run in table.partition_by("run")] == [10, 10]
    assert table.filter(loop=1)["step"].to_list() == [*range(5)] * 2


def named_recording():
    """Two robots with the same loops, whose samples leave two to a frame; and their receiver."""

    def robot(name):
        rows = []
        for step in range(3):
            shared = {"frame": step, "wait_ms": 2.0, "delivered": True}
            rows.append(sample(step, "odom", x=(step, math.nan), **shared))
            rows.append(sample(step, "mode", x=(), goal="monitor", value=[] if step else {}, **shared))
        rows.append(
            sample(0, "stop", x=(math.nan, 2**62), goal="event", value={"why": 'é"', "at": 2**62 + 1})
        )
        return batch(rows, name.encode().ljust(8), gateway=name)

    heard = [
        Arrival("odom", 7, 1, 22.0, [1.0, None], 12.0, 25, gateway="b"),
        Control("odom", 7, 1, 9.0, [0.5], "b"),
    ]
    return robot("a"), robot("b"), batch(heard, b"receiver")


def check_named(table):
    assert table["loop"].n_unique() == 6
    odom = table.filter(name="odom", step=1).select("gateway", "x", "u", "delay_steps", "goal", "link")
    assert odom.rows() == [
        ("a", [1.0, None], None, None, "control", "ip"),
        ("b", [1.0, None], [0.5], 2, "control", "ip"),
    ]
    assert table.filter(name="mode", gateway="a")["value"].to_list() == ["{}", "[]", "[]"]
    assert json.loads(table.filter(goal="event")["value"][0]) == {"why": 'é"', "at": 2**62 + 1}


def test_named_loops_keep_their_gateways_goals_and_values_and_a_shared_frame_counts_once(tmp_path):
    table = joined(*named_recording())
    check_named(table)
    write_table(table, tmp_path / "named.parquet")
    assert read_table(tmp_path / "named.parquet").equals(table)
    sends = sends_of(table, 0.0, 0)
    assert (len(sends), set(sends["loop"])) == (8, {0, 1})
    assert signals_of(table).is_empty()


def test_a_receivers_recording_alone_is_refused_and_beside_other_traces_left_out(tmp_path, capsys):
    SegmentLog(tmp_path, "receiver", 10**6, 10**5).append(named_recording()[-1])
    with pytest.raises(GotlError, match="no samples from a sensor"):
        read_sources([tmp_path])
    (tmp_path / "probe.csv").write_text("time_ms,x\n0,1\n10,2\n")
    assert len(read_sources([tmp_path])) == 2 and "left out" in capsys.readouterr().err


def test_format_2_opens():
    check_named(read_sources([SAMPLES.with_name("recording-2")]))
    check_named(read_table(SAMPLES.with_name("traces-2.parquet")))


def test_the_largest_value_fits_a_batch_that_is_nearly_full():
    builder = BatchBuilder()
    for step in itertools.takewhile(lambda _: not builder.full, itertools.count()):
        builder.add(sample(step, f"loop/{step}", x=(), value=step))
    assert builder.add(sample(0, "large", x=[0.0] * 30_000, value='"' * 32_000))
    assert open_batch(builder.encode(BatchId(bytes(8), 0), Origin("default"), 0.0))[1].series[-1].values


def test_an_input_without_a_run_or_with_too_large_a_step_is_left_out():
    assert not any(
        map(BatchBuilder().add, [Control(1, None, 0, 0.0, [1.0]), Control(1, 7, 2**70, 0.0, [1.0])])
    )


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(18, 150), st.binary(min_size=1, max_size=3))
def test_a_damaged_batch_is_refused_or_unchanged(at, junk):
    whole = batch(map(sample, range(20)))
    try:
        assert open_batch(whole[:at] + junk + whole[at + len(junk) :]) == open_batch(whole)
    except BadMessage as error:
        assert error.why == "malformed"


def test_a_torn_or_damaged_file_loses_only_the_batches_touched(tmp_path):
    log = SegmentLog(tmp_path, "name", 10**7, 10**6)
    places = [log.append(filler(seq, 100))[0] for seq in range(4)]
    data = bytearray(places[0].path.read_bytes())
    data[places[1].offset + 9] ^= 0x40
    places[0].path.write_bytes(data[:-5])
    assert [id_of(each).seq for _, each in read_segment(places[0].path)] == [0, 2]


def test_a_spool_drops_its_oldest_and_is_there_after_a_restart(tmp_path):
    spool = Spool(tmp_path, 200_000)
    for seq in range(50):
        spool.add(filler(seq))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 200_000
    assert spool.dropped + len(spool) == 50 and spool.dropped >= 30
    again = Spool(tmp_path, 200_000)
    waiting = again.oldest(100, set())
    assert [each.seq for each in waiting] == list(range(spool.dropped, 50))
    again.release(waiting)
    assert not len(again) and not list(tmp_path.iterdir())


def test_the_archive_keeps_its_size_counts_gaps_and_knows_copies_of_what_it_dropped(tmp_path):
    path = tmp_path / "traces.db"
    archive = Archive(path, 500_000)
    batches = [(GATEWAY, BatchId(b"sensor-1", seq), filler(seq)) for seq in range(200) if seq not in (5, 190)]
    for start in range(0, 200, 20):
        assert all(archive.add(batches[start : start + 20]))
    assert not any(archive.add(batches))
    assert archive.counts() == {("default", "gw/sensor-1"): (198, 2)}
    assert archive.add([(GATEWAY, BatchId(b"sensor-1", 190), filler(190))]) == [True]
    assert archive.counts() == {("default", "gw/sensor-1"): (199, 1)}
    archive.close()
    assert 250_000 < path.stat().st_size <= 500_000
    assert [id_of(each).seq for _, _, each in read_archive(path)][:2] == [190, 199]


def test_only_the_newest_of_a_long_recording_is_read(tmp_path, monkeypatch, capsys):
    log = SegmentLog(tmp_path, "name", 10**7, 1000)
    for seq in reversed(range(20)):
        log.append(batch([sample(seq)], seq=seq))
    monkeypatch.setattr(recordings, "MAX_BYTES", 1000)
    steps = read_sources([tmp_path])["step"].to_list()
    assert 2 < len(steps) < 20 and steps == list(range(20 - len(steps), 20))
    assert "only the newest" in capsys.readouterr().err


def test_what_the_first_release_stored_still_opens(tmp_path):
    folder = shutil.copytree(SAMPLES, tmp_path / "copy")
    for part in ("recording", "trainer"):
        assert read_sources([folder / part]).select("x", "u", "delay_steps").row(1) == ([1.5], [0.25], 2)
    key = read_public_key(folder / "trainer/trainer.pub")
    order = open_signed(Order, key, order_topic("default"), (folder / "order").read_bytes())
    assert ModelStore(folder).read_record().good == order.fleet
    config = TrainerConfig(broker="mqtt://localhost", state_dir=folder / "trainer")
    assert Registry(config, print).sites["default"].record.order == order


def test_newer_formats_are_refused(tmp_path):
    folder = shutil.copytree(SAMPLES, tmp_path / "copy")
    whole = batch([sample(0)])
    SegmentLog(folder / "spool", "spool", 10**6, 10**5).append(whole[:5] + b"\x03" + whole[6:])
    sqlite3.connect(folder / "trainer/traces.db").execute("PRAGMA user_version = 2").connection.close()
    (folder / "trainer/sites/default.json").write_text('{"format": 2}')
    (folder / "new.pub").write_text("gotl-trainer-public-2 00")
    config = TrainerConfig(broker="mqtt://localhost", state_dir=folder / "trainer")
    for opening in (
        lambda: read_sources([folder / "spool"]),
        lambda: Spool(folder / "spool", 10**6),
        lambda: read_sources([folder / "trainer"]),
        lambda: Registry(config, print),
        lambda: read_public_key(folder / "new.pub"),
    ):
        with pytest.raises(GotlError, match="upgrade gotl"):
            opening()
