"""The files under deploy/. What needs root and a service manager is in test_under_systemd.py."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gotl.doctor import access
from gotl.monitoring.metrics import DAEMON_METRICS
from gotl.runtime import credentials
from gotl.service.keyfile import load_key
from gotl_models.lab.rig import with_prctl
from gotl_protocol.errors import GotlError
from support.daemons import GOTL, PATIENCE_S, Daemon, free_port, wait_for
from support.programs import need
from support.watching import flows, watched

DEPLOY = Path(__file__).parents[2] / "deploy"
UNITS = pytest.mark.parametrize("role", ["sensor", "receiver"])
_PR_SET_MDWE = 65


def unit(role):
    return (DEPLOY / f"systemd/gotl-{role}@.service").read_text()


def setting(role, key):
    return re.findall(f"^{key}=(.*)$", unit(role), re.MULTILINE)


def analyze(tmp_path, role, *words):
    path = tmp_path / f"gotl-{role}@tank.service"
    path.write_text(unit(role).replace("/opt/gotl/bin/gotl", sys.executable))
    command = [need("systemd-analyze", "apt install systemd"), *words, path]
    return subprocess.run(command, capture_output=True, text=True)


@UNITS
def test_the_unit_verifies(tmp_path, role):
    result = analyze(tmp_path, role, "verify", "--recursive-errors=no")
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@UNITS
def test_the_sandbox_scores_two_or_better(tmp_path, role):
    result = analyze(tmp_path, role, "security", "--offline=true", "--threshold=20")
    assert result.returncode == 0, result.stdout
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", result.stdout)[1]) <= 2.0


def test_the_units_differ_only_in_their_role_and_have_what_the_daemons_need():
    assert unit("sensor").replace("sensor", "receiver") == unit("receiver")
    assert "ORT_DISABLE_TELEMETRY=1" in setting("sensor", "Environment")[0].split()
    made = re.findall(r"^g (\S+)", (DEPLOY / "sysusers/gotl.conf").read_text(), re.MULTILINE)
    assert (
        set(setting("sensor", "SupplementaryGroups")[0].split())
        == {"dialout", *made}
        == set(access.UNIT_GROUPS)
    )


@pytest.fixture
def deployed(rig):
    """The units' own command lines on the example configs, unable to write code to memory, with metrics on."""
    etc, daemons, ports = rig.folder / "etc/tank", [], []
    (etc / "secrets").mkdir(parents=True)
    shutil.copy(rig.key_file, etc / "secrets/tank.key")
    for role in ("sensor", "receiver"):
        example = (DEPLOY / f"examples/{role}.toml").read_text()
        (etc / f"{role}.toml").write_text(example.replace("serial:///dev/gotl-radio", rig.link))
        line = setting(role, "ExecStart")[0].replace("%i", "tank").replace("/etc/gotl", str(etc.parent))
        program, *words = shlex.split(line.replace("%t", str(rig.folder)))
        path = Path(words[words.index("--socket") + 1])
        assert f'socket = "/run/{path.relative_to(rig.folder)}"' in example
        assert path.parent == rig.folder / setting(role, "RuntimeDirectory")[0].replace("%i", "tank")
        assert Path(program).name == GOTL[-1]
        path.parent.mkdir(parents=True)
        ports.append(free_port(socket.SOCK_STREAM))
        words += ["--socket-group", os.getgid(), "--metrics", ports[-1]]
        if role == "sensor":
            words += ["--max-rate-hz", 20]  # on an idle link the model drops nothing
        daemons.append(Daemon(words, path, under=with_prctl(_PR_SET_MDWE, 1)))
    rig.daemons += daemons
    return [daemon.ready() for daemon in daemons], ports


def test_the_example_runs_and_has_every_series_of_the_dashboard_and_the_alerts(rig, deployed):
    daemons, ports = deployed
    with watched(*daemons) as witness, socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as stranger:
        flows(witness)
        stranger.sendto(b"?", ("127.0.0.1", int(rig.link.rpartition(":")[2])))
        wait_for(lambda: daemons[0].loop()["dropped"] and daemons[1].status()["bad_frames"])
    opener, labels = urllib.request.build_opener(urllib.request.ProxyHandler({})), {"job", "instance"}
    # These need a broker, a budget, or a link that drops or is full.
    unserved = (
        "fleet.connected",
        "link.drops",
        "path.rate_bit_s",
        "budget.used_bytes",
        "budget.forecast_bytes",
    )
    served = {f"gotl_{DAEMON_METRICS[key][0]}" for key in unserved}
    for port in ports:
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE_S) as answer:
            for family in text_string_to_metric_families(answer.read().decode()):
                served |= {sample.name for sample in family.samples}
                labels |= {name for sample in family.samples for name in sample.labels}
    text = "\n".join([*dashboard_queries(), (DEPLOY / "prometheus/alerts.yml").read_text()])
    named = set(re.findall(r"\b(?:gotl|process)_\w+", text))
    assert len(named) > 15
    assert named <= served
    assert set(re.findall(r'(\w+)=~?"', text) + re.findall(r"\$labels\.(\w+)", text)) <= labels


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/gotl.json").read_text())["panels"]
    return [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel["targets"]]


def test_the_alerts_fire_when_they_should_and_the_dashboards_queries_parse(tmp_path):
    promtool = need("promtool", "apt install prometheus")
    queries = [{"record": f"panel{i}", "expr": query} for i, query in enumerate(dashboard_queries())]
    (tmp_path / "panels.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": queries}]}))
    subprocess.run([promtool, "check", "rules", tmp_path / "panels.yml"], check=True)

    sensor, receiver, steady, rising = 'role="sensor"', 'role="receiver"', "0+0x20", "0+6000x20"
    # Alert: its series, each with its values when all is well and when it is not.
    cases = {
        "GotlDaemonDown": [('up{job="gotl"}', "1+0x20", steady)],
        "GotlLinkDown": [("gotl_link_up", "1+0x20", steady)],
        "GotlLoopUnhealthy": [("gotl_loop_healthy", "1+0x20", steady)],
        "GotlUnhealthy": [("gotl_healthy", "1+0x20", steady)],
        # An app that writes once in ten minutes is in order until the daemon says otherwise.
        "GotlAppSilent": [
            (f'gotl_loops{{{sensor},reason="app_silent"}}', "_x20", "1+0x20"),
            ("gotl_last_sample_age_seconds", "600+0x20", "600+0x20"),
        ],
        "GotlBeyondTolerance": [(f"gotl_loops_beyond_tolerance{{{sensor}}}", steady, "3+0x20")],
        "GotlEventsDropped": [("gotl_app_events_dropped_total", steady, "0+1x20")],
        "GotlOverrun": [("gotl_app_lines_shed_total", steady, rising)],
        "GotlLoopFlapping": [("gotl_outages_total", steady, "0+1x20")],
        "GotlHighLoss": [
            (f"gotl_lost_total{{{receiver}}}", "0+600x20", rising),
            (f"gotl_frames_total{{{receiver}}}", rising, rising),
        ],
        "GotlGuardTripping": [
            (f"gotl_guard_trips_total{{{sensor}}}", "0+6x20", "0+600x20"),
            (f"gotl_samples_total{{{sensor}}}", rising, rising),
        ],
        "GotlUnauthenticFrames": [('gotl_bad_frames_total{reason="unknown_key"}', "0+1x20", "0+400x20")],
        "GotlStalled": [("gotl_stalls_total", steady, "0+1x20")],
        "GotlSlowController": [("gotl_app_samples_skipped_total", steady, "0+1x20")],
        "GotlBrokerDown": [("gotl_broker_up", "1+0x20", steady)],
    }
    rules = DEPLOY / "prometheus/alerts.yml"
    assert list(cases) == re.findall(r"alert: (\w+)", rules.read_text())
    no_loop = [
        (f"gotl_healthy{{{sensor}}}", "1+0x20", "1+0x20"),
        ('gotl_loops{reason="up"}', "1+0x20", "_x20"),
    ]
    no_sample = [
        ("gotl_last_sample_age_seconds", "0+60x20", "0+60x20"),
        ("gotl_samples_total", "1+0x20", steady),
    ]
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": each[0], "values": each[1 + bad]} for each in series],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] * bad,
                }
            ],
        }
        for alert, series in [*cases.items(), ("GotlAppSilent", no_loop), ("GotlAppSilent", no_sample)]
        for bad in (0, 1)
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    subprocess.run([promtool, "test", "rules", tmp_path / "tests.yml"], check=True)


def test_the_dashboard_is_not_green_for_dead_daemons_and_keeps_sites_apart(tmp_path):
    panels = json.loads((DEPLOY / "grafana/gotl.json").read_text())["panels"]
    queries = {each["title"]: re.sub(r"\$\w+", ".*", each["targets"][0]["expr"]) for each in panels}

    def case(series, **answers):
        return {
            "input_series": [{"series": name, "values": str(value)} for name, value in series.items()],
            "promql_expr_test": [
                {"expr": queries[title], "exp_samples": [{"labels": "{}", "value": v} for v in values]}
                for title, values in zip(
                    ("Daemons down", "Unhealthy loop ends"), answers.values(), strict=True
                )
            ],
        }

    two_sites = {f'gotl_loop_healthy{{instance="{site}",loop="1"}}': 0 for site in "ab"}
    tests = [
        case({'up{job="gotl",instance="a"}': 0}, down=[1], unhealthy=[]),
        case({'up{job="gotl",instance="a"}': 1} | two_sites, down=[0], unhealthy=[2]),
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"tests": tests}))
    subprocess.run(
        [need("promtool", "apt install prometheus"), "test", "rules", tmp_path / "tests.yml"], check=True
    )
    assert not any("by (loop)" in query for query in queries.values())


def test_a_secret_closed_to_the_daemon_comes_from_systemd_but_never_an_outdated_one(rig, monkeypatch):
    assert setting("sensor", "LoadCredential") == ["secrets:/etc/gotl/%i/secrets"]
    (rig.folder / "secrets").mkdir()
    original, copy = rig.new_key("secrets/tank.key"), rig.new_key("secrets_tank.key")
    own_id, copy_id = load_key(original).id, load_key(copy).id
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(rig.folder))
    assert load_key(original).id == own_id
    monkeypatch.setattr(credentials.os, "access", lambda *_: False)  # root may read any file
    assert load_key(original).id == copy_id
    before_ns = original.stat().st_ctime_ns
    wait_for(lambda: rig.new_key("secrets/tank.key").stat().st_ctime_ns != before_ns)
    with pytest.raises(GotlError, match="restart the daemon, or run: chgrp gotl-keys"):
        load_key(original)
    original.unlink()
    original.symlink_to(rig.key_file)
    with pytest.raises(GotlError, match="is a symbolic link"):
        load_key(original)
    original.unlink()
    with pytest.raises(GotlError, match="there is no key file"):
        load_key(original)
