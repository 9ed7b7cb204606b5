"""The real endpoints over the emulated radio channel and over emulated modems, on virtual time."""

import math
import statistics
from functools import partial
from types import SimpleNamespace

from gotl.links.dispatch import open_link
from gotl.policies import load_policy
from gotl_models.network.emulator import Air
from gotl_models.network.modem import Modem, ModemPair
from gotl_models.network.spec import load_network
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.radio.bridge import FrameEnd
from gotl_protocol.radio.framing import Deframer, enframe
from gotl_protocol.records.trace import Arrival
from gotl_protocol.session.session import LinkTraits
from support.endpoints import World

SETTLING_MS, FIRST_STOP_MS = 5000.0, 10_000.0


def traits_of(url):
    link = open_link(url, None)
    return LinkTraits(*(getattr(link, name) for name in LinkTraits._fields))


def default_policy():
    policy = load_policy("default")
    return NamedPolicy(policy.name, policy.make)


class _Driven(World):
    """A world that runs the events of its `medium`."""

    _wake_ms = math.inf

    def _arm(self):
        if self.medium.next_event_ms < self._wake_ms:
            self._wake_ms = self.medium.next_event_ms
            self.at(self._wake_ms, self._wake)

    def _wake(self):
        if self.now_ms >= self._wake_ms:
            self._wake_ms = math.inf
            self.medium.run_until(self.now_ms)
            self._arm()

    def soon(self, call, *arguments):
        """Not from within the medium, which an answer would enter again."""
        self.at(self.now_ms, partial(call, *arguments))


class RadioWorld(_Driven):
    def __init__(self, network="re-mote", seed=0):
        super().__init__(seed, link=traits_of("serial:///radio"))
        self.medium = Air(load_network(network), seed)

    def launch(self, sender, frame):
        up = sender is not self.hub
        gateway = sender if up else frame.peer
        self.medium.send(
            self.now_ms,
            self.gateways.index(gateway),
            up,
            len(frame.data),
            lambda: self.soon(self.inject, frame.data, gateway, up),
            lambda outcome, _: self.soon(self._done, sender, frame.token, outcome == FrameEnd.SENT),
        )
        self._arm()

    def _done(self, sender, token, on_air):
        if sender.running:
            sender.endpoint.on_done(token, on_air, sender.now_ms)
            sender.poll()


class ModemWorld(_Driven):
    """It has room for one gateway."""

    def __init__(self, modem, max_frame=116, seed=0):
        super().__init__(seed, link=traits_of(f"serial:///modem?radio=modem&max_frame={max_frame}"))
        self.medium = ModemPair(modem, seed)
        for end in (0, 1):
            self.medium.connect(end, partial(self._hear, Deframer(max_frame), end == 1))

    def launch(self, sender, frame):
        self.medium.feed(int(sender is self.hub), self.now_ms, enframe(frame.data, self.link.max_frame_bytes))
        self._arm()

    def _hear(self, deframer, up, data):
        for frame in deframer.feed(data):
            self.soon(self.inject, frame, self.gateways[0], up)


def overload_modem(air_bps, loops, max_frame=116, seconds=40, seed=0, **modem):
    """Random walks, written together at five times what the air carries, while stops go the other way."""
    world = ModemWorld(Modem(air_bps, **modem), max_frame, seed)
    profile = {"accept": ["stop"], "claims_name": True}
    gateway = world.gateway(loops=range(loops), policy=default_policy(), **profile)
    # A frame has about 23 bytes of its own, and each exact sample takes 9.
    tick_bytes = 9 * loops + 23 * math.ceil(9 * loops / (max_frame - 19))
    period_ms, byte_ms = tick_bytes * 8000 / air_bps / 5, 8000 / air_bps
    walks, taken_ms, ages_ms, stops_ms, delays_ms = [0.0] * loops, [], [], [], []

    def on_sample(event):
        if isinstance(event, Arrival) and world.now_ms > SETTLING_MS:
            ages_ms.append(world.now_ms - taken_ms[event.step])

    def on_stop(event):
        if isinstance(event, Arrival):
            delays_ms.append(world.now_ms - stops_ms[event.value])

    world.hub.on_event, gateway.on_event = on_sample, on_stop
    early_bytes = 0
    while world.now_ms < 1000 * seconds:
        taken_ms.append(world.now_ms)
        for loop in range(loops):
            walks[loop] += world.random.gauss()
            gateway.offer(loop, poll=False, x=[walks[loop]])
        gateway.poll()
        if world.now_ms < SETTLING_MS:
            early_bytes = world.medium.counts["overflowed"]
        elif FIRST_STOP_MS + 2100 * len(stops_ms) < world.now_ms < 1000 * seconds - 3000:
            stops_ms.append(world.now_ms)
            world.hub.offer("stop", to="gw", value=len(stops_ms) - 1, goal="event")
        world.run(period_ms)
    sizes = [len(data) + world.link.overhead_bytes for at_ms, data in gateway.sent if at_ms > SETTLING_MS]
    return SimpleNamespace(
        world=world,
        overflowed_bytes=world.medium.counts["overflowed"] - early_bytes,
        age_ms=statistics.median(ages_ms or [math.inf]),
        frame_ms=statistics.fmean(sizes) * byte_ms,
        used=9 * len(ages_ms) * byte_ms / (1000 * seconds - SETTLING_MS),
        stops=len(stops_ms),
        stop_delays_ms=delays_ms,
        stale=sum(cause is not None for at_ms, _, cause in world.hub.changes if at_ms > FIRST_STOP_MS),
    )


def crowd_before_receiver(gateways=20, seed=0, network="re-mote"):
    """How long until all have delivered a sample: after the receiver's start, and after its restart."""
    world = RadioWorld(network, seed)
    world.hub.running = False

    def tick(end, loop, x):
        end.offer(loop, x=[x])
        wait_ms = 10 + 0.1 * world.random.expovariate(1)
        world.at(world.now_ms + wait_ms, partial(tick, end, loop, 0.9 * x + world.random.gauss()))

    for loop in range(gateways):
        end = world.gateway(name=f"robot{loop}", loops=[loop], policy=default_policy())
        world.at(10 * world.random.random(), partial(tick, end, loop, 0.0))
    world.run(2500)
    took_ms = []
    for _ in range(2):
        live, world.hub.running = set(), False
        world.restart_hub().on_event = lambda event, live=live: (
            isinstance(event, Arrival) and live.add(event.loop)
        )
        took_ms.append(world.run_until(lambda live=live: len(live) == gateways))
        world.run(500)
    return took_ms
