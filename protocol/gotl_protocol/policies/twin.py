"""A copy of the controller at the sensor, which tells what the real one believes.

It is fed the samples known to have arrived. News comes late, so it keeps a checkpoint from which it replays
the steps since. An ACK does not say when its frame arrived: half the round trip stands in. A frame that
asked for no ACK is taken to arrive. The controller's step is the signal's tick.
"""

from dataclasses import dataclass, field

from gotl_protocol.admission.loop import Loop
from gotl_protocol.control import HISTORY_STEPS, MAX_STATES, Controller, act, receive
from gotl_protocol.flat import floats
from gotl_protocol.window import ACKED, CONFIRMED, IN_FLIGHT, RING, Window

KEPT_FRAMES = 32
_LONGEST_REPLAY = HISTORY_STEPS // 4


@dataclass(slots=True)
class Twin:
    controller: Controller = field(default_factory=Controller)
    noted_seq: int = 0  # the values of earlier frames are in `frames`
    fed_seq: int = -1
    saved_step: int = 0
    saved_sample_step: int = -1
    saved: list[float] = floats(3 * MAX_STATES)
    sample: list[float] = floats(MAX_STATES)
    frames: list[float] = floats(KEPT_FRAMES * MAX_STATES)


def follow(twin: Twin, loop: Loop) -> None:
    """Go on to the newest sample. `twin.controller.estimate` is then what the controller takes it to be."""
    controller, signal, window = twin.controller, loop.signal, loop.window
    if signal.count != controller.states:
        raise ValueError("x has another length than the state in the policy's plant file")
    if signal.has_reference:
        for i in range(signal.count):
            controller.reference[i] = signal.components[i].reference
    if signal.tick == 0 or signal.tick != controller.step + 1:
        _restart(twin, loop)
    # A frame carries the newest sample, so those sent since the last call carry the previous one.
    for seq in range(max(twin.noted_seq, window.next_seq - KEPT_FRAMES), window.next_seq):
        for i in range(signal.count):
            twin.frames[seq % KEPT_FRAMES * MAX_STATES + i] = signal.components[i].previous
    twin.noted_seq = window.next_seq
    for seq in range(max(twin.fed_seq + 1, window.next_seq - KEPT_FRAMES), window.next_seq):
        slot = seq % RING
        confirmed = window.fate[slot] == ACKED or window.fate[slot] == CONFIRMED
        trusted = window.fate[slot] == IN_FLIGHT and not window.asked[slot]
        if confirmed or trusted:
            rtt_ms = window.rtt_ms[slot] if window.rtt_ms[slot] > 0.0 else window.srtt_ms
            arrival = arrival_step(loop, seq, rtt_ms / 2)
            if confirmed or arrival < signal.tick:
                _deliver(twin, window, seq, min(arrival, signal.tick - 1))
                _save(twin)
                twin.fed_seq = seq
    if signal.tick - twin.saved_step > _LONGEST_REPLAY:
        rewind(twin, signal.tick - _LONGEST_REPLAY // 2)
        _save(twin)
    _run_to(controller, signal.tick)


def suppose(twin: Twin, loop: Loop, seq: int, delay_ms: float) -> None:
    """Make the estimate what it would be if frame `seq` took `delay_ms` to arrive. `rewind` undoes it."""
    _deliver(twin, loop.window, seq, min(arrival_step(loop, seq, delay_ms), loop.signal.tick))
    _run_to(twin.controller, loop.signal.tick)


def arrival_step(loop: Loop, seq: int, delay_ms: float) -> int:
    return loop.window.tick[seq % RING] + int(min(delay_ms / max(loop.signal.period_ms, 1e-3), HISTORY_STEPS))


def rewind(twin: Twin, step: int) -> None:
    """Go back to the checkpoint, and from there on to `step`."""
    controller = twin.controller
    controller.step, controller.sample_step = twin.saved_step, twin.saved_sample_step
    for i in range(controller.states):
        controller.estimate[i] = twin.saved[3 * i]
        controller.error[i] = twin.saved[3 * i + 1]
        controller.error_sum[i] = twin.saved[3 * i + 2]
    _run_to(controller, step)


def _save(twin: Twin) -> None:
    controller = twin.controller
    twin.saved_step, twin.saved_sample_step = controller.step, controller.sample_step
    for i in range(controller.states):
        twin.saved[3 * i] = controller.estimate[i]
        twin.saved[3 * i + 1] = controller.error[i]
        twin.saved[3 * i + 2] = controller.error_sum[i]


def _deliver(twin: Twin, window: Window, seq: int, arrival: int) -> None:
    rewind(twin, arrival)
    for i in range(twin.controller.states):
        twin.sample[i] = twin.frames[seq % KEPT_FRAMES * MAX_STATES + i]
    receive(twin.controller, window.tick[seq % RING], twin.sample)


def _run_to(controller: Controller, step: int) -> None:
    while controller.step < step:
        act(controller)


def _restart(twin: Twin, loop: Loop) -> None:
    controller = twin.controller
    controller.step, controller.sample_step = loop.signal.tick - 1, -1
    for i in range(controller.states):
        controller.estimate[i] = controller.reference[i]
        controller.error[i] = controller.error_sum[i] = 0.0
    twin.noted_seq, twin.fed_seq = loop.window.next_seq, loop.window.next_seq - 1
    _save(twin)
