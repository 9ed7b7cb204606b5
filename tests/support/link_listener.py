"""A link's listener that keeps what it is told, and a way to wait for it."""

import asyncio
import time


class Recorder:
    def __init__(self):
        self.frames = []
        self.done = []
        self.changes = []

    def on_frame(self, frame, peer, waited_ms=0.0):
        self.frames.append((frame, peer))

    def on_done(self, loop, on_air):
        self.done.append((loop, on_air))

    def on_link(self, up, detail):
        self.changes.append((up, detail))


async def until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.002)


async def reaches(link, state):
    await until(lambda: link.describe()["state"] == state)
    return link.describe()
