"""The bridges' units under a real service manager, installed as docs/guide/signals.md says."""

import sys

import pytest

from support.daemons import wait_for
from support.manager import CHECKOUT, service_manager
from support.manual import code_blocks
from support.programs import need

LISTEN = "timeout 0.3 socat -u UNIX:/run/gotl/receiver-tank/app.sock -"
[STEPS] = [block for block in code_blocks("guide/signals.md", "sh") if "systemctl" in block]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    lines = code_blocks("guide/operating.md", "sh")[0].splitlines()
    install = "\n".join(
        line for line in lines if line.startswith(("install", "systemd-")) and "udev" not in line
    )
    with service_manager(tmp_path_factory.mktemp("host")) as run:

        def host(script):
            result = run(script)
            assert result.returncode == 0, result.stdout + run("journalctl -o cat -n 30").stdout
            return result.stdout

        host(f"""
            {install}
            gotl keygen /etc/gotl/tank/secrets/tank.key
            install -m644 deploy/examples/{{sensor,receiver}}.toml /etc/gotl/tank/
            sed -i 's|serial:///dev/gotl-radio|udp://127.0.0.1:7600|; /^loop = /d' /etc/gotl/tank/*.toml
            sed -i "s/^loops = .*/name = '$HOSTNAME'/" /etc/gotl/tank/receiver.toml
            systemctl start gotl-receiver@tank gotl-sensor@tank
        """)
        yield host


def stops_cleanly(host, unit):
    shown = host(f"systemctl stop {unit}; systemctl show -p Result -p NRestarts {unit}")
    return sorted(shown.split()) == ["NRestarts=0", "Result=success"]


def test_mqtt_crosses_the_sandbox_with_a_password_that_only_root_may_read(host):
    need("mosquitto", "apt install mosquitto")
    uncomment = r"sed -Ei 's/^# (user|password)/\1/' /etc/gotl/tank/bridge-mqtt.toml"
    login = {"username": "gotl", "password": "pw"}
    publish = f"import paho.mqtt.publish as p; p.single('plant/t', '21.5', auth={login})"
    host(f"""
        (umask 077; echo pw > /etc/gotl/tank/secrets/broker.password)
        mosquitto_passwd -c -b /root/passwords gotl pw
        printf 'user root\\nlistener 1883\\npassword_file /root/passwords\\n' > /root/broker.conf
        systemd-run -p DefaultDependencies=no mosquitto -c /root/broker.conf
        {STEPS.replace("systemctl", f"{uncomment}; systemctl")}
        sed 's/-m gotl/-c/' /opt/gotl/bin/gotl > /root/python
    """)
    wait_for(lambda: '"value":21.5' in host(f'sh /root/python "{publish}" && {LISTEN} || true'))
    assert stops_cleanly(host, "gotl-bridge-mqtt@tank")


def test_ros_crosses_the_sandbox_from_another_users_node(host):
    need(str(CHECKOUT / ".venv/ros/bin/python"), "make .venv/.ros")
    python = "python{}.{}".format(*sys.version_info)
    packages = f"/opt/checkout/.venv/ros/lib/{python}/site-packages"
    node = (
        "import rclpy, time, sensor_msgs.msg as m; rclpy.init(domain_id=1); node = rclpy.create_node('arm')\n"
        "joints = node.create_publisher(m.JointState, '/joint_states', 1)\n"
        "while True: joints.publish(m.JointState(name=['knee'])); time.sleep(0.05)"
    )
    host(f"""
        mkdir -p /opt/ros/jazzy /opt/gotl-ros/bin
        echo "export PYTHONHOME=/opt/python PYTHONPATH={packages}:$PWD/protocol:$PWD/daemon
            export LD_LIBRARY_PATH=/opt/python/lib$(printf :%s {packages}/ros_*.libs $PWD/.venv/ros/lib)
        " > /opt/ros/jazzy/setup.sh
        grep -v ^export /opt/gotl/bin/gotl > /opt/gotl-ros/bin/gotl && chmod 755 /opt/gotl-ros/bin/gotl
        echo ROS_DOMAIN_ID=1 > /etc/gotl/tank/bridge-ros2.env
        {STEPS.replace("mqtt", "ros2")}
        . /opt/ros/jazzy/setup.sh
        ROS_HOME=/root /opt/python/bin/{python} -c "{node}" &> /root/node.log &
    """)
    wait_for(lambda: '"name":["knee"]' in host(f"cat /root/node.log; {LISTEN} || true"))
    assert stops_cleanly(host, "gotl-bridge-ros2@tank")
