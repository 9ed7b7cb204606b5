"""What was written against the manual of gotl 0.1.0 still works. The files in `released/` must not be updated."""

import hashlib
import math
import pkgutil
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from gotl.service.config import ReceiverConfig, SensorConfig, load_config
from gotl_models.commands.model_export import export
from gotl_models.fleet.config import TrainerConfig
from support.daemons import wait_for
from support.manual import DOCS, options_of
from support.programs import need

RELEASED = Path(__file__).with_name("released")
NAMES = tomllib.loads((RELEASED / "names.toml").read_text())
IMPORTS = """
    gotl:Sensor gotl:Receiver gotl:AsyncSensor gotl:AsyncReceiver gotl:Predictor gotl:Reply gotl:Sample gotl:Event
    gotl:Refused gotl:DaemonError gotl.plants.spec:load_plant gotl.policies:load_policy
    gotl_models.bench.cases gotl_models.bench.tuning:tune gotl_models.compiled gotl_models.network.spec:load_network
    gotl_models.codebook.belief:LOST gotl_models.codebook.belief:Team gotl_models.codebook.book:load_book
    gotl_models.sim.scenario:LoopSpec gotl_models.sim.scenario:Scenario gotl_models.sim.scenario:Sender
    gotl_models.sim.central:Scheduled gotl_models.sim.traces:simulated_traces gotl_models.traces.table:read_table
"""


def compiled(folder, *sources):
    subprocess.run([need("cc", "apt install gcc"), *sources, "-I", folder, "-o", folder / "run"], check=True)
    return folder / "run"


def test_the_samples_of_its_stored_formats_are_unchanged():
    for digest, name in map(str.split, (RELEASED / "formats.sha256").read_text().splitlines()):
        assert hashlib.sha256((DOCS.parent / "tests/formats" / name).read_bytes()).hexdigest() == digest, name


def test_its_commands_options_and_keys_are_all_there():
    for command, options in NAMES["options"].items():
        assert set(options.split()) <= options_of(command), command
    for config in (SensorConfig, ReceiverConfig, TrainerConfig):
        assert set(NAMES["keys"][config.__name__].split()) <= set(config.model_fields)


def test_its_import_paths_resolve():
    assert all(pkgutil.resolve_name(name) is not None for name in IMPORTS.split())


def test_its_settings_files_mean_the_same():
    assert load_config(SensorConfig, RELEASED / "sensor.toml", {}).key_file == RELEASED / "secrets/tank.key"
    line = load_config(SensorConfig, RELEASED / "line.toml", {})
    assert (line.for_loop(3).goal, line.for_loop(3).limits) == ("monitor", [(0.5, 3.0)])
    for name, loops in (("receiver.toml", [1]), ("keys.toml", [1, 2])):
        assert list(load_config(ReceiverConfig, RELEASED / name, {}).keys[0].loops) == loops
    assert load_config(TrainerConfig, RELEASED / "trainer.toml", {}).storage_mb == 2048


@pytest.mark.parametrize("language", ["py", "c"])
def test_its_controllers_steer_and_fail_safe(rig, language):
    source = RELEASED / f"controller.{language}"
    command = [sys.executable, source] if language == "py" else [compiled(rig.folder, source)]
    receiver, sensor = rig.pair()
    with subprocess.Popen([*command, receiver.socket, "1"], stdout=subprocess.PIPE, text=True) as controller:
        try:
            assert controller.stdout.readline() == "safe\n"
            subprocess.run([sys.executable, DOCS / "examples/sensor.py", sensor.socket, "30"], check=True)
            last = wait_for(lambda: (words := controller.stdout.readline().split())[0] == "29" and words)
            assert float(last[1]) == pytest.approx(-0.8 * math.sin(29 / 20), abs=1e-15)
            assert "safe\n" in controller.stdout
        finally:
            controller.kill()


def test_a_policy_reads_what_it_could_and_decides(rig):
    shutil.copy(RELEASED / "reader.py", rig.folder)
    rig.receiver(wait=False)
    app = (
        rig.sensor("--policy", "reader:Reader,level=0.5", "--no-guard", cwd=rig.folder).wait_state("up").app()
    )
    replies = [app.ask({"x": x}) for x in (0.1, 0.2, 1.0)]
    assert [(each["admitted"], each["reason"]) for each in replies] == [(False, "policy")] * 2 + [
        (True, "policy")
    ]


def test_its_c_calls_send_frames(tmp_path):
    export("default", c=True, out=tmp_path, components=1)
    frames = int(subprocess.check_output([compiled(tmp_path, RELEASED / "calls.c", tmp_path / "gotl.c")]))
    assert 10 <= frames <= 110  # between `max_silence` and `max_rate_hz`, in 2 s
