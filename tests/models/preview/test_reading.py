"""Logs as people save them, and bags."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from gotl_models.preview import settings
from gotl_models.preview.media import IdealLink
from gotl_models.preview.player import Player
from gotl_models.preview.sources import read_recording
from gotl_models.preview.times import Timing
from gotl_protocol.errors import GotlError

LEVEL = {"level": ([0, 2000, 4000], [1.5, 2.25, -3.5])}


def read(path, *patterns, **timing):
    recording = read_recording(path, Timing(**timing), list(patterns))
    return {each.name: (each.time_ms.tolist(), list(each.values)) for each in recording.series}


@pytest.fixture
def log(tmp_path):
    def write(text):
        (tmp_path / "log.csv").write_bytes(text.replace("|", "\n").encode())
        return tmp_path / "log.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "time_s,level|10,1.5|12,2.25|14,-3.5|",
        "\ufeffPlant 7||Zeit;level\r|[ms];m\r|0;1,5\r|2000;2,25\r|4000;-3,5\r|Total;0,25\r|",
        "Date,2026-03-01|,Time (min),level,note|0,0,1.5,|1,0.033333333,2.25,|2,0.066666667,-3.5,|",
        "level\ttimestamp|-3.5\t1772323204000000000|2.25\t1772323202000000000|1.5\t1772323200000000000|",
        "when,level|2026-03-01T23:59:58Z,1.5|2026-03-02T01:00:00+01:00,2.25|2026-03-02 00:00:02,-3.5|",
        "Date;Time;level|01.02.2026;23:59:58;1,5|02.02.2026;00:00:00;2,25|02.02.2026;00:00:02;-3,5|",
        "time,level|3/13/2026 11:59:58 PM,1.5|3/14/2026 12:00:00 AM,2.25|3/14/2026 12:00:02 AM,-3.5|",
        "time,level|31-Jan-26 23:59:58,1.5|01-Feb-26 00:00:00,2.25|01-Feb-26 00:00:02,-3.5|",
        "time,level|23:59:58.5,1.5|00:00:00.5,2.25|00:00:02.5,-3.5|",
        "time_s,level|0,1.5 m|2,2.25 m|4,-3.5 m|",
        "time_s,level|0,1.5|1,Bad|2,2.25|3,NaN|3.5,|4,-3.5|5",
        "time_s,level|0,1.5|0,2.25|4,-3.5|",
    ],
)
def test_an_untidy_log_reads_like_a_clean_one(log, text):
    assert read(log(text)) == LEVEL


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,level|0,1|10,2|20,3|", "may be in any unit"),
        ("time,level|01/02/2026 10:00,1|02/02/2026 10:00,2|", "line 2.*the day or the month first"),
        ("time,level|10:15,1|10:16,2|", "hours or minutes"),
        ("time_s;level|0;1,234|1;2,345|", "a decimal or thousands"),
        ("time_s,level|0,1|1,about 2|2,3|", r"line 3: column 2 \(level\): 'about 2'"),
        ("level,flow|1,2|3,4|", "--time.*--rate-hz"),
        ("0,1|1,2|", "no header"),
        ("time_s,level|0,1|", "a longer recording"),
        ("time_s,level|", "no samples"),
        ("time_s,level|0,|1,|", "no signal with a reading"),
        ("time_s,level|0,1|1e12,2|", "20 years"),
        ("", "no header"),
    ],
)
def test_what_is_ambiguous_or_empty_is_refused_with_its_cause(log, text, cause):
    with pytest.raises(GotlError, match=cause):
        read(log(text))


def test_options_say_what_a_log_does_not(log):
    assert read(log("n,level|0,1.5|2,2.25|4,-3.5|"), title="n", unit="s") == LEVEL
    assert read(log("level|1.5|2.25|-3.5|"), rate_hz=0.5) == LEVEL
    assert read(log("level,flow|1.5,1|2.25,2|-3.5,3|"), "lev*", rate_hz=0.5) == LEVEL


def test_states_counts_and_awkward_titles(log):
    found = read(log("time_s,pump,mode,7,a,a|0,TRUE,auto,1,1,3|1,false,by hand,2,2,4|"))
    values = {name: values for name, (_, values) in found.items()}
    assert values == {"pump": [True, False], "mode": ["auto", "by hand"], "signal/7": [1, 2]} | {
        "a": [1, 2],
        "a (2)": [3, 4],
    }


def test_a_historian_gives_a_row_for_each_reading(log):
    rows = "0,a,1.5,Good|2,a,2.5,Good|0,b,7,Good|1,b,8,Good|"
    assert read(log("time_s,Tag Name,Value,Quality|" + rows)) == {
        "a": ([0, 2000], [1.5, 2.5]),
        "b": ([0, 1000], [7, 8]),
    }


def test_parquet_with_nested_columns(tmp_path):
    times = [datetime(2026, 3, 1) + timedelta(seconds=2 * i) for i in range(3)]
    nested = [{"z": [1.0, 2.0]}, {"z": [3.0, None]}, {"z": [float("nan"), 4.0]}]
    table = pl.DataFrame({"level": LEVEL["level"][1], "pose": nested, "at": times})
    table.write_parquet(path := tmp_path / "log[1].parquet")
    assert read(path) == LEVEL | {"pose.z.0": ([0, 2000], [1, 3]), "pose.z.1": ([0, 4000], [2, 4])}
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(GotlError, match="not a whole Parquet file"):
        read(path)


def write_bag(path, kind):
    ros1 = kind == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_JAZZY)
    types = store.types
    storage = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
    writer = rosbag1.Writer(path) if ros1 else rosbag2.Writer(path, version=9, storage_plugin=storage)
    serialize = store.serialize_ros1 if ros1 else store.serialize_cdr
    scan, image = "sensor_msgs/msg/LaserScan", "sensor_msgs/msg/CompressedImage"
    with writer:
        scans = writer.add_connection("/robot/scan", scan, typestore=store)
        images = writer.add_connection("/camera", image, typestore=store)
        for i in range(40):
            stamp = types["builtin_interfaces/msg/Time"](100 + i // 10, i % 10 * 10**8)
            header = types["std_msgs/msg/Header"](*[i] * ros1, stamp, "laser")
            ranges = np.array([np.inf, np.nan] + [1.0 + (i >= 20) + 0.001 * (i % 2)] * 30, np.float32)
            message = types[scan](header, 0.0, 1.0, 0.5, 0.0, 0.5, 0.0, 8.0, ranges, ranges[:0])
            writer.write(scans, 10**18 + i * 10**8, serialize(message, scan))
        writer.write(
            images, 2 * 10**18, serialize(types[image](header, "png", np.zeros(10**5, np.uint8)), image)
        )
    return next(path.glob("*.mcap")) if kind == "mcap" else path


@pytest.mark.parametrize("kind", ["ros1", "sqlite", "mcap"])
def test_a_bag_gives_the_loops_of_the_bridge_and_stamps_cause_no_send(kind, tmp_path, capsys):
    recording = read_recording(
        write_bag(tmp_path / ("run.bag" if kind == "ros1" else "run"), kind), Timing(), []
    )
    assert "left out /camera: a sensor_msgs/msg/CompressedImage" in capsys.readouterr().err
    (series,) = recording.series
    assert (series.name, series.time_ms[-1]) == ("robot/scan", 3900)
    assert series.values[1]["header"]["stamp"] == {"sec": 100, "nanosec": 10**8}
    assert series.values[0]["ranges"][:3] == ["inf", None, 1.0]
    moving = {signal.name: signal.span for signal in series.signals if signal.span}
    assert moving == {"robot/scan.ranges": pytest.approx(1.001)}
    tolerances = settings.tolerances_of(settings.read_rules(["/robot/scan=0.05"]), recording.signals)
    outcome = Player(settings.load(settings.to_toml(recording, tolerances, None)), IdealLink()).play(
        recording
    )
    assert outcome.copies[0].time_ms[1:] == pytest.approx([2000], abs=1)


def test_a_bags_transforms_are_one_tree_as_the_bridge_sends_it(tmp_path):
    store, kind = get_typestore(Stores.ROS2_JAZZY), "tf2_msgs/msg/TFMessage"

    def make(name, *fields):
        return store.types[name.replace("/", "/msg/")](*fields)

    with rosbag2.Writer(tmp_path / "run", version=9) as writer:
        connection = writer.add_connection("/tf", kind, typestore=store)
        for i in range(30):
            header = make("std_msgs/Header", make("builtin_interfaces/Time", i, 0), "odom")
            place = make("geometry_msgs/Vector3", float(i // 3), 0.0, 0.0)
            pose = make(
                "geometry_msgs/Transform", place, make("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0)
            )
            frame = make("geometry_msgs/TransformStamped", header, "cab"[i % 3], pose)
            time_ns = 10**18 + i // 3 * 10**8 + i % 3 * 10**6
            writer.write(connection, time_ns, store.serialize_cdr(store.types[kind]([frame]), kind))
    (series,) = read_recording(tmp_path / "run", Timing(), []).series
    assert series.time_ms[:4].tolist() == [0, 20, 100, 120]
    last = series.values[-1]["transforms"]
    assert [(each["child_frame_id"], each["transform"]["translation"]["x"]) for each in last] == [
        (name, 9) for name in "abc"
    ]
    assert [signal.name for signal in series.signals if signal.span] == [
        f"tf.transforms.{i}.transform.translation.x" for i in range(3)
    ]


def test_a_damaged_bag_is_named(tmp_path):
    path = write_bag(tmp_path / "run", "mcap")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(GotlError, match=r"cannot read .* as a ROS bag"):
        read(path)
