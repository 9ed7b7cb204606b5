"""Faults of the host: its disk, its clock, and a library that calls home."""

import os
import resource
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from support.daemons import wait_for
from support.programs import need
from support.watching import flows, is_answered, watched

# Moves the wall clock of a process by the seconds that the symlink $SHIFT points to.
CLOCKS = """
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t id, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, id, time);
    char seconds[32] = "";
    if (id == CLOCK_REALTIME && readlink(getenv("SHIFT"), seconds, 31) > 0) time->tv_sec += atol(seconds);
    return result;
}
"""


def test_a_full_disk_stops_no_sample_and_is_reported(rig):
    full = ("prlimit", "--fsize=0:unlimited")
    saving = ("--record-dir", rig.folder / "traces", "--incident-dir", rig.folder / "incidents")
    with Path("/dev/full").open("wb") as log:
        receiver = rig.receiver(*saving, wait=False, under=full, stderr=log)
    words = ("--policy", "all", "--limits", "-1:1")
    sensor = rig.sensor(*saving, *words, under=full, stderr=subprocess.PIPE)
    with watched(sensor, receiver.ready()) as witness:
        for daemon in (sensor, receiver):
            wait_for(lambda each=daemon: each.status()["recording"]["notes"])
        assert receiver.status()["log_lines_dropped"]
        flows(witness)
        resource.prlimit(receiver.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        wait_for(lambda: any(path.stat().st_size for path in rig.folder.glob("traces/*receiver*")))
    assert sensor.stop() == 0
    with sensor.process.stderr as log:
        text = log.read()
    assert b"incident_failed" in text
    assert b"internal_error" not in text
    assert not list((rig.folder / "incidents").iterdir())


def test_steps_of_the_wall_clock_change_only_the_logs_timestamps(rig):
    library = rig.folder / "clocks.so"
    compiler = need("cc", "apt install gcc")
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-xc", "-", "-o", library], input=CLOCKS.encode(), check=True
    )

    def shifted(name):
        return {
            "env": os.environ | {"LD_PRELOAD": str(library), "SHIFT": str(rig.folder / name)},
            "wait": False,
        }

    receiver = rig.receiver("--summary-s", 0.2, **shifted("receiver"))
    sensor = rig.sensor("--policy", "all", "--summary-s", 0.2, **shifted("sensor"))
    with watched(sensor.ready(), receiver.ready()) as witness:
        flows(witness)
        for name, daemon in (("sensor", sensor), ("receiver", receiver)):
            for seconds in (3600, -3600):
                (rig.folder / name).unlink(missing_ok=True)
                (rig.folder / name).symlink_to(str(seconds))
                daemon.wait_event("summary", len(daemon.events("summary")) + 2)
                logged = datetime.fromisoformat(daemon.events("summary")[-1]["timestamp"])
                assert logged.timestamp() - datetime.now().timestamp() == pytest.approx(seconds, abs=60)
                flows(witness)
                is_answered(witness, 5)
    assert max(summary["peak_age_ms"] for summary in receiver.events("summary")) < 60_000
    assert max(stall["stalled_ms"] for stall in [{"stalled_ms": 0}, *sensor.events("stalled")]) < 60_000
    assert sensor.loop()["handshakes"] == 1


@pytest.mark.parametrize("package", ["gotl.sensor", "gotl_models"])
def test_telemetry_is_off_before_any_of_our_code_can_import_onnx_runtime(package):
    code = (
        f"import {package}, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "1 False\n"


def test_a_sensor_with_a_model_has_no_socket_but_its_own_and_writes_nothing_home(rig):
    home = rig.folder / "home"
    home.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    sensor = rig.sensor("--link", f"serial://{rig.folder}/absent", env=env | {"HOME": str(home)})
    assert sensor.app().ask({"x": 1})["admitted"]
    process = Path(f"/proc/{sensor.process.pid}")
    held = {link.readlink().name.strip("socket:[]") for link in (process / "fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6", "udp", "udp6") if (path := process / "net" / name).exists()]
    assert not held & {line.split()[9] for path in tables for line in path.read_text().splitlines()[1:]}
    assert sensor.stop() == 0
    assert not list(home.iterdir())
