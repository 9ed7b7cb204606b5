import json
import subprocess

import pytest

from support.daemons import GOTL
from support.programs import need


def run(*words):
    need("mosquitto", "apt install mosquitto")
    result = subprocess.run([*GOTL, *words, "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.timeout(1200)
def test_the_demo_sees_its_whole_story():
    story = run("demo", "fleet")
    assert story["mse_after"] < story["mse_before"] and story["simulated_gain"] > 1
    assert len(set(story["models"])) == 1 and story["started_from"] not in story["models"][0]
    assert story["harmful"]["guard_admitted"] > 0


def test_the_ingest_benchmark_accounts_for_every_sample():
    result = run("bench", "ingest", "--sensors", "25", "--seconds", "2")
    assert result["samples_stored"] == 25 * 100 * 2 < result["rows_stored"]
