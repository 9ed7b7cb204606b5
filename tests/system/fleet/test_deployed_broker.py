"""The files of deploy/mosquitto, on a real Mosquitto."""

import asyncio
import math
import os
import re
import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import aiomqtt
import pytest

from gotl.fleet.bus import Bus, check_broker
from gotl.runtime.tomlfile import read_toml, validate
from gotl.service.fleet_config import BrokerConfig, FleetConfig
from gotl_models.fleet.config import TrainerConfig
from gotl_models.fleet.registry import trainer_key
from gotl_protocol.errors import GotlError
from support.broker import Fleet, plants
from support.daemons import run_gotl, wait_for
from support.programs import need

DEPLOY = Path(__file__).parents[3] / "deploy"


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    need("openssl", "apt install openssl")
    folder = tmp_path_factory.mktemp("broker")
    subprocess.run(
        [DEPLOY / "mosquitto/make-certificates", "127.0.0.1"], cwd=folder, check=True, capture_output=True
    )
    (folder / "passwords").touch(0o600)
    for user in ("trainer", "gw", "other"):
        (folder / user).write_text(f"{user}-secret\n")
        command = [
            need("mosquitto_passwd", "apt install mosquitto"),
            "-b",
            "passwords",
            user,
            f"{user}-secret",
        ]
        subprocess.run(command, cwd=folder, check=True)
    (folder / "gotl.acl").write_bytes((DEPLOY / "mosquitto/gotl.acl").read_bytes())
    return folder


@pytest.fixture
def fleet(secrets):
    settings = (DEPLOY / "mosquitto/gotl.conf").read_text().replace("/etc/mosquitto/gotl", str(secrets))
    with Fleet(re.sub("(?m)^listener .*", "", settings)) as fleet:
        fleet.broker.url = fleet.broker.url.replace("mqtt:", "mqtts:")
        yield fleet


def login(secrets, user):
    return {"ca_file": secrets / "ca.crt", "password_file": secrets / user}


def check(fleet, secrets, **changes):
    usual = {"broker": fleet.broker.url, "gateway": "gw", "trainer_key_file": fleet.state / "trainer.pub"}
    return asyncio.run(check_broker(FleetConfig(**usual | login(secrets, "gw") | changes)))


def test_traces_and_a_model_of_over_2_mb_pass_tls_and_the_acl(fleet, secrets, tmp_path):
    trainer = fleet.trainer(wait=False, **login(secrets, "trainer"))
    fleet.receiver(wait=False)
    sensor = fleet.sensor(*fleet.config(policy="all", **login(secrets, "gw"))).wait_state("up")
    trainer.ready()
    with plants(sensor):
        fleet.wait_sampling("gw/sensor-1")
        model = fleet.model_file("wide", hidden=25_000)
        assert model.stat().st_size > 2_000_000 and fleet.model("promote", model).returncode == 0
        sensor.wait_event("model_on_probation")
    wait_for(lambda: sensor.status()["fleet"]["counters"]["batches_stored"])

    assert "is the trainer's" in check(fleet, secrets)
    trainer_key(tmp_path)
    for fault, changes in {
        "refuses the user 'gw'": {"password_file": secrets / "other"},
        "cannot trust": {"ca_file": None},
        "trainer.pub again": {"trainer_key_file": tmp_path / "trainer.pub"},
    }.items():
        with pytest.raises(GotlError, match=fault):
            check(fleet, secrets, **changes)


async def test_a_gateway_neither_speaks_for_another_nor_hears_it(fleet, secrets):
    def client(user):
        tls = ssl.create_default_context(cafile=secrets / "ca.crt")
        password = user and f"{user}-secret"
        return aiomqtt.Client(
            "127.0.0.1", fleet.broker.port, username=user, password=password, tls_context=tls
        )

    async def heard_first(listener):
        async with asyncio.timeout(30):
            return (await anext(listener.messages)).topic.value

    async with client("trainer") as trainer, client("gw") as gateway, client("other") as other:
        for listener in (trainer, gateway):
            await listener.subscribe("gotl/#")
        for topic in (
            "all/order",
            "up/gw/sensor-1/traces",
            "down/gw/sensor-1/receipt",
            "up/other/sensor-1/traces",
        ):
            await other.publish(f"gotl/default/{topic}", b"x", qos=1)
        assert await heard_first(trainer) == "gotl/default/up/other/sensor-1/traces"
        for topic in ("down/other/sensor-1/receipt", "down/gw/sensor-2/receipt"):
            await trainer.publish(f"gotl/default/{topic}", b"x", qos=1)
        assert await heard_first(gateway) == "gotl/default/down/gw/sensor-2/receipt"
    with pytest.raises(aiomqtt.MqttError, match="authorized"):
        await client(None).__aenter__()


def test_a_gateway_logs_in_by_certificate(secrets):
    settings = (DEPLOY / "mosquitto/gotl.conf").read_text().replace("/etc/mosquitto/gotl", str(secrets))
    settings += f"cafile {secrets}/ca.crt\nrequire_certificate true\nuse_identity_as_username true\n"
    with Fleet(re.sub("(?m)^listener .*", "", settings)) as fleet:
        fleet.broker.url = fleet.broker.url.replace("mqtt:", "mqtts:")
        own = {"client_cert_file": secrets / "broker.crt", "client_key_file": secrets / "broker.key"}
        assert "accepts gw" in check(fleet, secrets, password_file=None, **own)
        with pytest.raises(GotlError, match="its key, without a passphrase"):
            check(fleet, secrets, **own | {"client_key_file": secrets / "ca.key"})


async def test_an_upload_may_outlast_the_keepalive():
    async def pump(reader, writer, bytes_per_s):
        with closing(writer):
            while data := await reader.read(4096):
                writer.write(data)
                await asyncio.sleep(len(data) / bytes_per_s)

    async def relay(reader, writer):
        relays.append(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", fleet.broker.port)
        await asyncio.gather(pump(reader, far_writer, 50_000), pump(far_reader, writer, math.inf))

    async def upload(_):
        outcomes.append(await bus.retain_large("gotl/default/all/models/0", bytes(170_000)))

    relays = []
    with Fleet() as fleet:
        async with await asyncio.start_server(relay, "127.0.0.1") as server:
            config = BrokerConfig(
                broker=f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}", keepalive_s=1
            )
            bus, outcomes = Bus(config, "trainer", "gotl:trainer", lambda *_, **__: None, 4), []
            await bus.once(upload, lambda *_: None)
            await asyncio.gather(*relays)
    assert outcomes == [True]


def test_the_public_key_is_readable_whatever_the_umask(tmp_path):
    umask = os.umask(0o077)
    try:
        trainer_key(tmp_path)
    finally:
        os.umask(umask)
    assert [(tmp_path / f"trainer.{end}").stat().st_mode & 0o777 for end in ("key", "pub")] == [0o600, 0o644]


def test_wrong_settings_have_the_exit_code_that_the_unit_does_not_restart(tmp_path):
    (tmp_path / "trainer.toml").write_text(
        'broker = "mqtt://127.0.0.1"\nstate_dir = "state"\npassword_file = "gone"'
    )
    assert run_gotl("trainer", "--config", tmp_path / "trainer.toml").returncode == 78
    assert "RestartPreventExitStatus=2 78" in (DEPLOY / "systemd/gotl-trainer.service").read_text()


def test_the_example_settings_are_valid():
    (example,) = DEPLOY.rglob("trainer.toml")
    assert not validate(read_toml(example), TrainerConfig, "example").auto_promote


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["trainer", "--state-dir", "state", "--broker", "localhost"],
            "--broker: write the broker as mqtts://",
        ),
        (["model", "list", "--socket", "none"], "no trainer is listening at none"),
        (["model", "show", "threshold"], "is not a model"),
    ],
)
def test_mistakes_get_one_line(words, message, tmp_path):
    result = run_gotl(*words, cwd=tmp_path)
    assert result.returncode and message in result.stderr and result.stderr.count("\n") == 1


def test_a_shipped_model_is_shown_without_a_trainer():
    assert re.search(r"(?m)^observation +paper$", run_gotl("model", "show", "paper-lqg").stdout)
