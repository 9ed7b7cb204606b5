"""The doctor's view of what the units' own user can read."""

import pytest

from gotl.doctor import access
from gotl.service.config import SensorConfig, load_config

SETTINGS = """
loop = 1
link = "udp://127.0.0.1:7600"
socket = "/run/gotl/sensor-tank/app.sock"
key_file = "secrets/tank.key"
policy = "own.onnx"
codec = "book.json"
[fleet]
broker = "mqtts://broker.example.net"
ca_file = "ca.crt"
password_file = "secrets/password"
trainer_key_file = "trainer.pub"
"""
PUBLIC = ["sensor.toml", "own.onnx", "book.json", "ca.crt", "trainer.pub"]


@pytest.fixture
def folder(rig, monkeypatch):
    monkeypatch.setattr(access, "HIDDEN_FOLDERS", (str(rig.folder / "home"),))
    (rig.folder / "secrets").mkdir()
    for name in (*PUBLIC, "secrets/tank.key", "secrets/password"):
        (rig.folder / name).write_text(SETTINGS)
    for name, mode in ({".": 0o755, "secrets": 0o755} | dict.fromkeys(PUBLIC, 0o644)).items():
        (rig.folder / name).chmod(mode)
    for path in rig.folder.glob("secrets/*"):
        path.chmod(0o600)
    assert faults(rig.folder) == []
    return rig.folder


def faults(folder):
    config = folder / "sensor.toml"
    findings = access.check_access(config, load_config(SensorConfig, config, {}))
    return [finding.text for finding in findings if finding.level == "FAIL"]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_file_that_only_its_owner_can_read_fails(folder, name):
    (folder / name).chmod(0o600)
    assert faults(folder) == [f"the unit's user cannot read {folder / name}; run: chmod 644 {folder / name}"]


@pytest.mark.parametrize("name", [".", "secrets"])
def test_a_closed_folder_is_named_once(folder, name):
    (folder / name).chmod(0o700)
    (fault,) = faults(folder)
    assert fault.endswith(f"chmod 755 {folder / name}")


def test_a_link_in_place_of_a_secret_and_a_file_in_a_home_folder_fail(folder):
    (folder / "home").mkdir()
    for name, target in (("secrets/tank.key", "real.key"), ("ca.crt", "home/ca.crt")):
        (folder / name).rename(folder / target)
        (folder / name).symlink_to(folder / target)
    key, certificate = sorted(faults(folder), key=lambda text: "hides" in text)
    assert key.endswith(f"copy the file itself to {folder / 'secrets'}")
    assert f"hides {folder / 'home'}" in certificate
