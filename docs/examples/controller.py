"""A proportional controller at 100 Hz that fails safe. Usage: python controller.py SOCKET LOOP"""

import sys
import time

import gotl

loop = int(sys.argv[2])
with gotl.Receiver(sys.argv[1], loops=[loop]) as receiver:
    while True:
        sample = receiver.current(loop)  # None unless the sensor's app, the link and both daemons are well
        if sample is None or sample.x[0] is None:
            print("safe", flush=True)
        else:
            print(sample.step, -0.8 * sample.x[0], flush=True)
        time.sleep(0.01)
