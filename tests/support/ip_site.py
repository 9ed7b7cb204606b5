"""The fleet's whole loop for a site on an IP link, on real processes: traces up, a fit, training and a verdict.

    PYTHONPATH=tests python -m support.ip_site [POLICY]

Six loops share an emulated line of 60 kbit/s. It prints the trainer's events, and exits with 1 unless the trainer
either finds no gain or has the sensor keep a better model.
"""

import random
import sys
import time

import gotl
from gotl_models.lab.rig import LabRig
from support.broker import Fleet

LOOPS, PERIOD_S = [f"axis/{number}" for number in range(6)], 0.01
PATIENCE_S = 600
ENDS = ("model_discarded", "learning_failed", "canaries_passed", "rolled_back")


def is_an_end(event):
    return event["event"] in ENDS and not event.get("tries_again")


def run_plants(sensor_socket, receiver_socket, done):
    """Drifting plants, under a controller that acts and reports only when a sample comes."""
    rng, x, u = random.Random(0), dict.fromkeys(LOOPS, 0.0), dict.fromkeys(LOOPS, 0.0)
    with gotl.Sensor(sensor_socket) as sensor, gotl.Receiver(receiver_socket) as receiver:
        for step in range(round(PATIENCE_S / PERIOD_S)):
            began_s = time.monotonic()
            while news := receiver.receive(timeout_s=0):
                if isinstance(news, gotl.Sample):
                    u[news.loop] = -0.1 * news.x[0]
                    receiver.report(news.loop, step, [u[news.loop]], gateway=news.gateway)
            for loop in LOOPS:
                x[loop] += u[loop] + rng.gauss()
            sensor.send_many({"loop": loop, "x": [x[loop]], "step": step} for loop in LOOPS)
            if step % 50 == 0 and done():
                return
            time.sleep(max(0.0, began_s + PERIOD_S - time.monotonic()))


def main(policy="default"):
    with Fleet() as fleet, LabRig() as line:
        (line.folder / "line.toml").write_text('kind = "ip"\nrate_kbit_s = 60\ndelay_ms = 12\njitter_ms = 1')
        line.radio(line.folder / "line.toml", 1)
        trainer = fleet.trainer(check_s=1, effort=0.01, auto_promote=True)
        receiver = fleet.receiver(*fleet.config(), "--link", line.receiver_url())
        own = "--link", line.sensor_url(1), "--max-silence", 40
        sensor = fleet.gateway("arm", *fleet.config("arm", policy), *own).wait_up()
        run_plants(sensor.socket, receiver.socket, lambda: any(map(is_an_end, trainer.events())))
        print(trainer.log_file.read_text(), end="")
        print("The sensor runs", *{loop["model"] for loop in sensor.status()["loops"]})
        ends = [event["event"] for event in trainer.events() if is_an_end(event)]
        return ends[:1] not in (["model_discarded"], ["canaries_passed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
