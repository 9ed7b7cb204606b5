"""The manual's ROS 2 walkthrough, with real nodes in two domains, in a network namespace of their own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.bridges import walkthrough
from support.daemons import Rig
from support.programs import need

CHECKOUT = Path(__file__).parents[3]


@pytest.fixture
def inside():
    """The words that run a program in a namespace that has only loopback."""
    need("ip", "apt install iproute2")
    script = "ip link set lo up && echo up && read _"
    command = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"up\n":
            pytest.skip("this machine allows no network namespace")
        yield ["nsenter", "--target", str(holder.pid), "--user", "--net", "--preserve-credentials"]


def test_the_walkthrough(inside, monkeypatch):
    # As the manual installs it: gotl's source and four libraries, beside ROS.
    python = need(str(CHECKOUT / ".venv/ros/bin/python"), "make .venv/.ros")
    source = os.pathsep.join(str(CHECKOUT / each) for each in ("protocol", "daemon"))
    changes = {
        "/opt/gotl-ros/bin/gotl": f"PYTHONPATH={source} {python} {CHECKOUT}/tests/support/ros_bridge.py",
        "--topic /": "--topic /both --topic /",
        "--topic /odom": "--topic /odom --topic '/tf*'",
        "--accept stop": "--accept stop --accept both",
    }
    with Rig() as rig:
        monkeypatch.setenv(
            "FASTDDS_BUILTIN_TRANSPORTS", "UDPv4"
        )  # shared memory would reach out of the namespace
        monkeypatch.setenv("ROS_HOME", str(rig.folder))
        nodes = [*inside, python, CHECKOUT / "tests/support/ros_nodes.py"]
        with (
            subprocess.Popen(nodes, stdout=subprocess.PIPE) as user,
            walkthrough("ros2", rig, changes, inside) as (_, desk_bridge, _, robot_bridge),
        ):
            assert json.loads(user.stdout.readline()) == {
                "changed": [],
                "reliability": {"/odom": "RELIABLE", "/robot/scan": "BEST_EFFORT"},
                "sent for stamps": [],
                "the hand's stamp moves on": True,
                "static": [["camera", 1, 0.5], ["laser", 1, 0.5]],
                "latched": "two wheels",
                "speeds": [0.5],
                "stops": [True, True, False],
                "both": [[1, 2, 3, 4]] * 2,
                "late": ["late /odom", "late /robot/scan", "late /tf"],
                "late frames": [["base", 11.0], ["hand", 0.25]],
            }
            desk_bridge.process.terminate()
            desk_bridge.process.wait()
            desk_bridge.start()
            assert json.loads(user.stdout.readline()) == [1, 0, 0]
            assert robot_bridge.logged("left_out", "/robot/image")
            robot_bridge.process.terminate()
            assert robot_bridge.process.wait() == 143
            assert json.loads(user.stdout.readline())["/robot/description"] == "app_gone"
