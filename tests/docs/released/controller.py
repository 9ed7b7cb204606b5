"""A proportional controller at 100 Hz that fails safe. Usage: python controller.py SOCKET LOOP"""

import sys
import time

import gotl

OLDEST_MS = 500.0  # what the plant can bear

loop = int(sys.argv[2])
with gotl.Receiver(sys.argv[1], loops=[loop]) as receiver:
    while True:
        try:
            sample = receiver.latest(loop)
        except gotl.DaemonError:  # the next call connects again
            sample = None
        if sample is None or receiver.is_stale(loop) or sample.age_ms > OLDEST_MS:
            print("safe", flush=True)
        else:
            print(sample.step, -0.8 * sample.x[0], flush=True)
        time.sleep(0.01)
