"""The gateway units under a real service manager, installed as docs/guide/operating.md says."""

import pytest

from support.daemons import wait_for
from support.manager import service_manager
from support.manual import code_blocks
from support.programs import need

SENSOR, SOCKET = "gotl-sensor@tank", "/run/gotl/sensor-tank/app.sock"
KEY = "/etc/gotl/tank/secrets/tank.key"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with service_manager(tmp_path_factory.mktemp("host")) as run:

        def host(script, code=0):
            result = run(script)
            assert code in (None, result.returncode), result.stdout + run("journalctl -o cat -n 30").stdout
            return result.stdout

        install = code_blocks("guide/operating.md", "sh")[0].splitlines()
        host(
            "\n".join(
                line for line in install if line.startswith(("install", "systemd-")) and "udev" not in line
            )
        )
        host(f"""
            gotl keygen {KEY}
            install -m644 deploy/examples/{{sensor,receiver}}.toml /etc/gotl/tank/
            sed -i 's|serial:///dev/gotl-radio|udp://0.0.0.0:7600|' /etc/gotl/tank/receiver.toml
            sed -i 's|serial:///dev/gotl-radio|udp://localhost:7600|' /etc/gotl/tank/sensor.toml
            systemctl start gotl-receiver@tank {SENSOR}
        """)
        yield host


def shown(host, name):
    return host(f"systemctl show --value -p {name} {SENSOR}").strip()


def a_sample_crosses(host):
    send = f"""echo '{{"loop": 1, "x": [1.5]}}' | socat - UNIX:{SOCKET}"""
    listen = "timeout 0.5 socat -u UNIX:/run/gotl/receiver-tank/app.sock -"
    return wait_for(lambda: '"x":[1.5]' in host(f"{listen} & sleep 0.1; {send}; wait", None))


def test_a_sample_crosses_the_sandboxes_and_a_killed_daemon_comes_back(host):
    a_sample_crosses(host)
    status = host(f"cat /proc/{shown(host, 'MainPID')}/status")
    assert "Seccomp:\t2" in status and "Uid:\t0" not in status
    host(f"systemctl kill -s KILL {SENSOR}")
    wait_for(lambda: (shown(host, "NRestarts"), shown(host, "SubState")) == ("1", "running"))
    a_sample_crosses(host)


def test_a_reload_that_fails_makes_systemctl_fail_and_stops_nothing(host):
    pid = shown(host, "MainPID")
    host(f"cp -p {KEY} /root/key && mv /root/key {KEY}")
    host(f"systemctl reload {SENSOR}", 1)
    wait_for(lambda: "has changed since this daemon started" in host(f"journalctl -u {SENSOR} -o cat"))
    host(f"chgrp gotl-keys {KEY} && chmod 640 {KEY} && systemctl reload {SENSOR}")
    assert (shown(host, "MainPID"), shown(host, "SubState")) == (pid, "running")


def test_the_doctor_foresees_a_failed_start_and_the_unit_does_not_loop_on_it(host):
    host("""
        install -m600 daemon/gotl/shipped/default.onnx /etc/gotl/tank/own.onnx
        sed -i '1i policy = "own.onnx"' /etc/gotl/tank/sensor.toml
    """)
    remedy = "chmod 644 /etc/gotl/tank/own.onnx"
    assert remedy in host("gotl doctor /etc/gotl/tank/sensor.toml", 1)
    host(f"systemctl restart {SENSOR}", 1)
    assert (shown(host, "ExecMainStatus"), shown(host, "SubState")) == ("78", "failed")
    host(f"{remedy} && systemctl start {SENSOR}")


def test_a_start_that_may_yet_succeed_is_tried_again_at_leisure(host):
    host("cp -a /etc/gotl/tank /etc/gotl/twin && systemctl start --no-block gotl-receiver@twin")
    wait_for(lambda: "sleep 5" in host("systemctl status gotl-receiver@twin", None))
    assert "cannot listen" in host("journalctl -u gotl-receiver@twin -o cat")


def test_the_fleet_page_joins_a_gateway_to_a_trainer(host):
    need("mosquitto", "apt install mosquitto")
    _, trainer, gateway = code_blocks("guide/training.md#setting-up-a-fleet", "sh")
    table = code_blocks("guide/training.md#setting-up-a-fleet", "toml")[0].replace(
        "broker.example.net", "localhost"
    )
    trainer = trainer.replace(
        "systemctl", "sed -i s/broker.example.net/localhost/ /etc/gotl/trainer.toml\nsystemctl"
    )
    host(f"""
        cp -r deploy /root && cp deploy/mosquitto/* /root && cd /root && umask 077
        ./make-certificates localhost
        touch passwords && mosquitto_passwd -b passwords trainer one && mosquitto_passwd -b passwords press-1 two
        echo one > /etc/gotl/trainer.password && echo two > broker.password
        sed -i 's|/etc/mosquitto/gotl|/root|; 1i user root' gotl.conf
        systemd-run -p DefaultDependencies=no mosquitto -c /root/gotl.conf
        {trainer}
        cp /var/lib/gotl-trainer/trainer.pub .
        {gateway}
        echo '{table}' >> /etc/gotl/tank/sensor.toml
        gotl doctor /etc/gotl/tank/sensor.toml
        systemctl restart {SENSOR}
    """)
    wait_for(lambda: "press-1/sensor" in host("gotl model list --socket /run/gotl-trainer/socket"))
