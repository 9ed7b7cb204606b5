"""`gotl reload`, which the units run for `systemctl reload`."""

import pytest

from support.daemons import run_gotl


@pytest.mark.parametrize("role", ["sensor", "receiver"])
def test_the_command_tells_how_the_reload_went(rig, role):
    config = rig.folder / "daemon.toml"
    config.write_text("")
    daemon = getattr(rig, role)("--config", config)

    def reload():
        result = run_gotl("reload", "--socket", daemon.socket)
        return result.returncode, result.stdout + result.stderr

    assert reload() == (0, "Reloaded.\n")
    config.write_text("max_apps = 7")
    assert reload() == (0, "Reloaded, but the change to max_apps needs a restart.\n")
    rig.key_file.unlink()
    code, text = reload()
    assert code == 1
    assert "the reload failed" in text and str(rig.key_file) in text
    daemon.stop()
    assert reload()[0] == 1


def test_each_request_is_answered_while_samples_stream(rig):
    receiver, sensor = rig.pair("--policy", "all")
    app = receiver.app()
    sensor.app().ask({"x": 1.5})
    app.sample()
    app.write(b'{"reload": true}\n{"reload": true}')
    for _ in range(2):
        assert app.until(reloaded=True)[-1] == {"reloaded": True, "restart_needed": []}
