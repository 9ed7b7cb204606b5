"""Gives a sine to a sensor daemon at 100 Hz. Usage: python sensor.py SOCKET STEPS"""

import math
import sys
import time

import gotl

with gotl.Sensor(sys.argv[1]) as sensor:
    began_s = time.monotonic()
    for step in range(int(sys.argv[2])):
        time.sleep(max(0.0, began_s + step / 100 - time.monotonic()))
        reply = sensor.send([math.sin(step / 20)], step)
        print(reply.step, reply.admitted, reply.reason)
