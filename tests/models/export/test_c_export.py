"""The exported C against the daemon's own code."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gotl.policies import load_model, load_policy
from gotl_models.commands.model_export import export
from gotl_models.compress.shrink import quantise
from gotl_models.export.footprint import footprint
from gotl_models.mlp import Layer, Mlp, from_onnx, to_onnx
from gotl_protocol.errors import GotlError, UsageError
from gotl_protocol.policies.card import ModelCard
from support import c_export
from support.programs import need

DEFAULT = load_policy("default")
FORMAT_1 = Path(__file__).parents[2] / "formats" / "model-1.onnx"


@pytest.fixture(autouse=True)
def compilers():
    for program in ("cc", "make"):
        need(program, "apt install build-essential")


@pytest.fixture
def cortex_m3():
    need("arm-none-eabi-gcc", "apt install gcc-arm-none-eabi libnewlib-arm-none-eabi")
    need("qemu-system-arm", "apt install qemu-system-arm")


@pytest.fixture(scope="module")
def recording():
    return c_export.record_runs(DEFAULT, 100_000)


@pytest.fixture(scope="module")
def folders(recording, tmp_path_factory):
    return {
        components: c_export.export(DEFAULT, components, tmp_path_factory.mktemp("c"), events)
        for components, events in recording[0].items()
    }


def assert_agreement(replays, steps):
    assert sum(replay.steps for replay in replays) == steps
    assert sum(replay.different for replay in replays) <= steps / 1000


def assert_footprint_is_a_close_bound(policy, components, folder, replay):
    told = footprint(from_onnx(policy.model), policy.card, components)
    assert 0.9 * told.flash_bytes < c_export.flash_bytes(folder) <= told.flash_bytes
    assert 0.9 * told.ram_bytes < replay.state_bytes + replay.stack_bytes <= told.ram_bytes


def test_the_recording_reaches_every_part_of_the_guard_and_every_kind_of_frame(recording):
    wanted = {"policy", "max_rate", "limits", "out_of_range", "max_silence", "replace", "unchanged", "step"}
    assert wanted | {"sample", "repeat", "keepalive"} <= recording[1].keys()


def test_it_decides_as_the_daemon_does_on_the_host(folders):
    assert_agreement([c_export.on_host(folder) for folder in folders.values()], 100_000)


def test_it_decides_as_the_daemon_does_on_a_cortex_m3_and_fits(folders, cortex_m3):
    replays = {components: c_export.on_cortex_m3(folder) for components, folder in folders.items()}
    assert_agreement(replays.values(), 100_000)
    assert c_export.flash_bytes(folders[1]) < 10_000
    assert replays[1].state_bytes + replays[1].stack_bytes < 1024
    for components, replay in replays.items():
        assert_footprint_is_a_close_bound(DEFAULT, components, folders[components], replay)
        assert from_onnx(DEFAULT.model).layers[0].weight.size < replay.mean_instructions


@pytest.mark.parametrize(
    "constant", ["SIGNAL_SCALE_UP_GROWTH", "FLIGHT_LOSS_GAIN", "RADIO_RATE_AT_HALF_LOSS_HZ", "RADIO_GAIN"]
)
def test_the_comparison_notices_a_constant_that_is_a_fifth_off(constant, recording, tmp_path):
    header = c_export.export(DEFAULT, 1, tmp_path, recording[0][1]) / "gotl_model.h"
    header.write_text(header.read_text().replace(f"#define {constant} ", f"#define {constant} 1.2f * "))
    assert c_export.on_host(tmp_path).different > 100


def like_the_authors():
    """Their inputs and layer norms, in a network that admits what is far from zero."""
    rng = np.random.default_rng(1)

    def values(*shape):
        return rng.normal(0, 0.3, shape).astype(np.float32)

    first = Layer(values(12, 52), values(12), 1 + values(12), values(12))
    first.weight[:, -1] *= 2000
    second = Layer(values(10, 12), values(10), 1 + values(10), values(10))
    card = ModelCard(name="normed", observation="published", trained_range=30, unit=0.5, method="test")
    return load_model(to_onnx(Mlp((first, second, Layer(values(2, 10), values(2)))), card), "normed")


def quantised_default():
    mlp = from_onnx(DEFAULT.model)
    states = np.random.default_rng(0).normal(size=(200, mlp.widths[0])).astype(np.float32)
    return load_model(to_onnx(quantise(mlp, states), DEFAULT.card), "quantised")


@pytest.mark.parametrize(
    "make",
    [
        lambda: load_policy("paper-lqg"),
        lambda: load_policy(str(FORMAT_1)),
        like_the_authors,
        quantised_default,
    ],
)
def test_other_kinds_of_model_export_too(make, tmp_path, cortex_m3):
    policy = make()
    events, kinds = c_export.record_runs(policy, 4000)
    assert 200 < kinds["sample"] < 3800
    replays = []
    for components in events:
        folder = c_export.export(policy, components, tmp_path / str(components), events[components])
        replays.append(c_export.on_cortex_m3(folder))
        assert_footprint_is_a_close_bound(policy, components, folder, replays[-1])
    assert_agreement(replays, 4000)


def test_the_example_holds_its_plant_and_survives_a_second_export(tmp_path):
    export(out=tmp_path)
    c_export.make(tmp_path, tmp_path / "example")
    words = c_export.run(tmp_path / "example").split()
    assert 100 < int(words[1]) < 2000 and float(words[-1]) < 20
    (tmp_path / "example.c").write_text("mine")
    export("paper-pid", out=tmp_path, components=3)
    assert (tmp_path / "example.c").read_text() == "mine"
    assert "GOTL_COMPONENTS 3" in (tmp_path / "gotl_config.h").read_text()


def test_a_program_for_the_first_release_still_works(tmp_path):
    c_export.export(DEFAULT, 1, tmp_path)
    (tmp_path / "first.c").write_text("""
        #include <assert.h>
        #include "gotl.h"
        int main(void) {
            assert(GOTL_POLICY == 0 && GOTL_MAX_RATE == 1 && GOTL_LIMITS == 2 && GOTL_OUT_OF_RANGE == 3);
            assert(GOTL_MAX_SILENCE == 4 && GOTL_REPLACE == 6 && GOTL_NOT_FINITE == 255);
            assert(GOTL_NO_FRAME == 0 && GOTL_SAMPLE == 1 && GOTL_REPEAT == 2 && GOTL_KEEPALIVE == 3);
            assert(GOTL_EXTENDED == 0 && GOTL_PAPER == 1 && GOTL_PUBLISHED == 2 && GOTL_FRAMES == 38);
            gotl_loop loop;
            gotl_init(&loop, 0);
            assert(loop.may_stretch && loop.heartbeat_us == 200000 && loop.max_silence == 20);
            loop.monitor = loop.hold = true;
            loop.max_rate_hz = 50, loop.low[0] = -1, loop.high[0] = 1;
            float x[GOTL_COMPONENTS] = {2};
            gotl_verdict verdict = gotl_sample(&loop, x, 0, 0);
            assert(verdict.admit && verdict.reason == GOTL_LIMITS && gotl_wait_us(&loop) == 0);
            gotl_frame frame = gotl_next_frame(&loop, 0);
            assert(frame.kind == GOTL_SAMPLE && frame.ask_ack);
            gotl_on_done(&loop, true, 4000);
            gotl_on_ack(&loop, frame.seq, 0, 8000);
            assert(gotl_wait_us(&loop) == 192000 && gotl_next_frame(&loop, 200000).kind == GOTL_KEEPALIVE);
            gotl_on_new_peer(&loop);
            assert(gotl_next_frame(&loop, 200000).kind == GOTL_REPEAT);
        }
    """)
    c_export.run("cc", "first.c", "gotl.c", "-o", "first", cwd=tmp_path)
    c_export.run(tmp_path / "first")


def test_wild_samples_stray_acks_and_months_of_uptime_do_no_harm(tmp_path):
    c_export.export(DEFAULT, 1, tmp_path)
    (tmp_path / "wild.c").write_text("""
        #include <assert.h>
        #include <math.h>
        #include "gotl.h"
        int main(void) {
            const float values[] = {0, 1e-44f, 3e38f, -3e38f, NAN, 1, INFINITY, 1e-20f, 0};
            gotl_loop loop;
            uint32_t now = 0, silence = 0;
            gotl_init(&loop, now);
            for (uint32_t i = 0; i < 20000; i++) {
                float x = values[i < 10000 ? i % 9 : i / 500 % 9];
                now += i % 7 ? 10000 : 3500000000u;
                gotl_verdict verdict = gotl_sample(&loop, &x, 0, now);
                assert((verdict.reason == GOTL_NOT_FINITE) == !isfinite(x));
                silence = gotl_next_frame(&loop, now).kind == GOTL_NO_FRAME ? silence + 1 : 0;
                assert(silence < 7);
                gotl_on_ack(&loop, (uint16_t)(i % 2 ? i : loop.next_seq - i % 50), i * 2654435761u, now);
                assert(loop.loss >= 0 && loop.loss <= 1 && isfinite(loop.parts[0].scale));
            }
        }
    """)
    checks = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    c_export.run("cc", *checks, "wild.c", "gotl.c", "-o", "wild", cwd=tmp_path)
    assert subprocess.run(tmp_path / "wild").returncode == 0


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(tmp_path):
    out, huge = tmp_path / "out", tmp_path / "huge.onnx"
    layers = [replace(layer, weight=layer.weight * 1e14) for layer in from_onnx(DEFAULT.model).layers]
    huge.write_bytes(to_onnx(Mlp(tuple(layers)), DEFAULT.card))
    with pytest.raises(GotlError, match="could overflow"):
        export(str(huge), out=out)
    for rule in ("threshold", "vou", "nonsense"):
        with pytest.raises(UsageError, match="is not a model"):
            export(rule, out=out)
    assert not out.exists()
    (tmp_path / "gotl.c").write_text("mine")
    with pytest.raises(UsageError, match="not from an earlier export"):
        export(out=tmp_path)
    assert (tmp_path / "gotl.c").read_text() == "mine"
