"""The README's first steps and the tutorial, run from the pages themselves."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from support.daemons import free_port
from support.manual import DOCS, code_blocks
from support.programs import need


def edited(script, changes):
    for old, new in changes.items():
        assert old in script
        script = script.replace(old, new)
    return script


def run_bash(script):
    """What the script printed, and the commands in it that failed."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory(prefix="gotl-") as folder, tempfile.TemporaryFile("w+") as output:
        shutil.copytree(DOCS / "examples", Path(folder, "docs/examples"))
        shell = subprocess.Popen(
            ["bash", "-c", f"trap 'echo \"failed: $BASH_COMMAND\"' ERR\n{script}"],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            shell.wait(280)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            output.seek(0)
            print(text := output.read())
    assert "Traceback" not in text
    return text, [line.strip() for line in re.findall("^failed: (.*)", text, re.MULTILINE)]


def test_the_readme_carries_a_sample_from_end_to_end():
    need("socat", "apt install socat")
    start, end = code_blocks("../README.md#send-your-own-signal", "sh")
    [program] = code_blocks("../README.md", "python")
    script = f"{start}python <<'END'\n{program}END\n{end}"
    patient = "until gotl status --socket sensor.sock &> /dev/null; do sleep 0.2; done"
    text, failed = run_bash(edited(script, {"4750": str(free_port()), "sleep 2": patient}) + "wait")
    assert failed == []
    assert '{"step":0,"admitted":true,' in text
    level = re.search(r"^tank/level (\S+) is [\d.]+ ms old", text, re.MULTILINE)
    assert abs(float(level[1]) - 1.5) <= 0.01
    assert re.search(r'{"loop":"tank/valve",.*"step":0,.*"value":"open","age_ms":', text)
    assert re.search(r"gotl sensor .*: healthy", text)


def test_the_tutorial_records_trains_deploys_and_finds_its_faults():
    # Two seconds of traces are too few for a fit, so the network is named.
    shorter = {
        "beam.toml 3 60": "beam.toml 3 2",
        "beam.toml 3 5": "beam.toml 3 0.5",
        "--effort 0.1": "--effort 0.004 --network testbed",
    }
    text, failed = run_bash(edited("".join(code_blocks("guide/training.md#tutorial", "sh")), shorter))
    assert failed == [
        "gotl status --socket sensor1.sock",
        "gotl doctor --socket sensor1.sock",
        "gotl status --socket receiver.sock",
    ]
    for expected in (
        r"loop 3: RMS of each state",
        r"3 loop runs, [1-9]\d\d samples",
        r"Trained for 3 loop\(s\) on 3 gateway\(s\), with their default settings",
        r"(Gain|No gain) over the default",
        r"beam.onnx +\d",
        r"model +beam@",
        r"note +the last reload failed",
        r"problem +loop 1: no answer from a receiver",
        r"ok +link",
        r"a sensor at 1 uses the key \w+, which is not accepted",
    ):
        assert re.search(expected, text), expected
