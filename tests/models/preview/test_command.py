"""The command as a user runs it, and its settings under real daemons."""

import json
import time

import numpy as np
import polars as pl
import pytest

from support.daemons import Rig, run_gotl, wait_for

NAMES = ["tank/level", 'Druck "ö" $x^$', "flow.in"]
PERIOD_S = 0.02


@pytest.fixture
def log(tmp_path):
    walks = np.random.default_rng(2).standard_normal((len(NAMES), 250)).cumsum(axis=1).round(3)
    table = pl.DataFrame(dict(zip(NAMES, walks, strict=True)))
    table.with_columns(time_s=pl.int_range(pl.len()) * PERIOD_S).write_csv(tmp_path / "log.csv")
    return table


def test_its_settings_run_as_they_are_and_cost_what_it_said(log, tmp_path):
    done = run_gotl("preview", "log.csv", "--tolerance", "5%", "--budget", "1Mbit/s", "--json", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (tmp_path / found["picture"]).read_bytes().startswith(b"\x89PNG")
    config = tmp_path / found["settings"]
    with Rig() as rig:
        flags = ("--socket", rig.folder / "s", "--link", rig.link, "--key-file", rig.key_file)
        checked = json.loads(run_gotl("config", "check", config, *flags, "--json").stdout)
        assert checked["budget"] == "1000kbit/s"
        assert [checked["loops"][name]["tolerance"] for name in NAMES] == [
            pytest.approx(0.05 * (log[name].max() - log[name].min()), rel=0.01) for name in NAMES
        ]
        receiver = rig.receiver()
        sensor = rig.gateway("gateway", "--config", config).wait_up()
        app = sensor.app()

        def spent_bytes():
            path = sensor.status()["path"]
            return path["sent_bytes"] + path["received_bytes"]

        def write(row):
            lines = (json.dumps({"loop": name, "value": value}) for name, value in row.items())
            app.write("\n".join(lines).encode())
            assert all("admitted" in app.read() for _ in row)

        first, *rows = log.to_dicts()
        write(first)
        wait_for(lambda: len(receiver.status()["loops"]) == len(NAMES))
        before, began_s = spent_bytes(), time.monotonic()
        for tick, row in enumerate(rows):
            time.sleep(max(began_s + tick * PERIOD_S - time.monotonic(), 0))
            write(row)
        assert spent_bytes() - before == pytest.approx(found["methods"]["gotl"]["bytes"], rel=0.1)


def test_the_tables_name_every_signal_and_every_rival(log, tmp_path):
    done = run_gotl("preview", tmp_path / "log.csv", "--network", "cellular", "--out", tmp_path / "new")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(
        word in done.stdout for word in [*NAMES, "A month", "everything", "throttle", "MQTT on change"]
    )
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == [
        "log-preview.png",
        "log-preview.toml",
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["log.csv", "--budget", "lots"], "--budget: write a rate"), (["gone.csv"], "gone.csv does not exist")],
)
def test_bad_input_gets_one_line_and_leaves_no_file(log, tmp_path, words, cause):
    done = run_gotl("preview", *words, cwd=tmp_path)
    assert done.returncode and cause in done.stderr and done.stderr.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]
