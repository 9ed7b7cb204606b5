"""A simulated frame's way: packed by its gateway, taken by the receiver, and reported on."""

import math

from gotl_models.sim.commands import take_command
from gotl_models.sim.medium import submit
from gotl_models.sim.state import QUEUE_BIN_MS, QUEUE_BINS, REPORTS, Run, SimGateway
from gotl_protocol.control import receive
from gotl_protocol.path.flight import FRAMES
from gotl_protocol.path.packer import ITEMS, choose, commit, next_due_ms, wants_ack, write_chosen
from gotl_protocol.path.path import bare_at_ms, needs_probe, on_received, on_report, on_sent
from gotl_protocol.path.pricing import next_fate, review
from gotl_protocol.path.seen import is_new, mark_seen
from gotl_protocol.session.session import DEFAULT_MAX_DELAY_MS
from gotl_protocol.wire.records import QUARTERS_PER_MS
from gotl_protocol.wire.sizes import FRAME_BYTES

COMMANDS = 1 << 50
"""In the token of a frame or report of the way back."""
_GOOD_TIME_MS = 100.0


def poll(run: Run, index: int, now_ms: float) -> float:
    """Send what is due, and return when the gateway next needs attention."""
    gateway = run.gateways[index]
    path, packer, writer = gateway.path, gateway.packer, gateway.writer
    loops = run.loops[gateway.first : gateway.end]
    reviewed = False
    while True:
        while next_fate(path, packer, loops, now_ms) >= 0:
            pass
        if not reviewed:
            review(path, packer, loops, now_ms)
            reviewed = True
        choose(path, packer, loops, now_ms)
        write_chosen(path, packer, loops, writer, FRAME_BYTES, now_ms)
        has_news = packer.chosen > 0
        if not has_news and now_ms < bare_at_ms(path, now_ms):
            return next_due_ms(path, packer, now_ms)
        size = FRAME_BYTES + (writer.bits + 7) // 8 + 8 * writer.double_count
        if gateway.header_bytes > 0:
            size = gateway.header_bytes
            for at in range(packer.chosen):
                size += run.members[gateway.first + packer.ready[at]].sample_bytes
        ask = wants_ack(path, packer, loops, size, now_ms)
        ask = ask or (gateway.always_ask if has_news else needs_probe(path))
        seq = on_sent(path, size, has_news, ask, now_ms)
        _load(run, index, seq, size, ask, now_ms)
        commit(packer, loops, seq, ask, now_ms)
        submit(run.medium, now_ms, gateway.node, gateway.uplink, size, _token(gateway, seq << 1 | int(ask)))
        if now_ms >= run.warmup_ms:
            _count(run, gateway, size)


def _token(gateway: SimGateway, number: int) -> int:
    return number if gateway.uplink else number | COMMANDS


def _load(run: Run, index: int, seq: int, size_bytes: int, ask: bool, now_ms: float) -> None:
    """Keep what the frame carries, under the numbers that the packer is about to give its items."""
    gateway = run.gateways[index]
    for at in range(gateway.packer.chosen):
        i, slot = gateway.first + gateway.packer.ready[at], (gateway.packer.item_count + at) % ITEMS
        member, signal, cargo = run.members[i], run.loops[i].signal, run.cargo[index][slot]
        cargo[0], cargo[1], cargo[2] = member.spell, signal.step, member.rows - 1
        for j in range(signal.count):
            cargo[3 + j] = signal.components[j].pending
        member.tally.sent += now_ms >= run.warmup_ms
        if len(run.log[i]) > 0:
            row = run.log[i][member.rows - 1]
            if not row.sent:
                row.frame, row.wait_ms = seq, now_ms - row.time_ms
            row.sent, row.frame_bytes = True, size_bytes
            row.asked |= ask


def _count(run: Run, gateway: SimGateway, size_bytes: int) -> None:
    traffic = gateway.traffic
    traffic.frames += 1
    traffic.sent_bytes += size_bytes + gateway.path.overhead_bytes
    if gateway.uplink and len(run.medium.links) > 0 and not run.medium.links[0].stalled:
        queue_ms = run.medium.links[0].queue_ms
        last = QUEUE_BINS - 1
        traffic.queued[last if math.isnan(queue_ms) else int(min(queue_ms / QUEUE_BIN_MS, last))] += 1


def _items(gateway: SimGateway, seq: int) -> tuple[int, int]:
    packer = gateway.packer
    if seq < gateway.path.flight.next_seq - FRAMES:
        return 0, 0
    return max(packer.first_item[seq % FRAMES], packer.item_count - ITEMS), packer.end_item[seq % FRAMES]


def take_frame(run: Run, index: int, token: int, now_ms: float) -> None:
    """At the receiver."""
    gateway, seq = run.gateways[index], token >> 1
    seen, scored = gateway.seen, now_ms >= run.warmup_ms
    if not is_new(seen, seq):
        return
    way_ms = now_ms - gateway.path.flight.sent_ms[seq % FRAMES]
    gateway.least_way_ms = min(gateway.least_way_ms, way_ms)
    taken = way_ms - gateway.least_way_ms <= DEFAULT_MAX_DELAY_MS or not gateway.path.guarded
    mark_seen(seen, seq, taken, token & 1 == 1, now_ms)
    first, end = _items(gateway, seq)
    if first > gateway.packer.first_item[seq % FRAMES] and way_ms - gateway.least_way_ms < _GOOD_TIME_MS:
        gateway.traffic.overruns += 1
    for item in range(first, end if taken else first):
        i, cargo = gateway.first + gateway.packer.item_loop[item % ITEMS], run.cargo[index][item % ITEMS]
        member, step = run.members[i], int(cargo[1])
        controller = member.plant.controller
        if not gateway.uplink:
            take_command(run.members[member.twin], cargo[0], step, cargo[3:], now_ms)
        if cargo[0] != member.spell or not gateway.uplink:
            continue
        member.tally.delivered += scored
        if len(run.log[i]) > 0 and run.log[i][int(cargo[2])].delay_steps == 0:
            run.log[i][int(cargo[2])].delay_steps = controller.step - step + 1
        if step > controller.sample_step:
            member.fresh_ms = now_ms
            receive(controller, step, cargo[3:])
    if seen.owes_report:
        seen.owes_report = False
        report = gateway.reports[gateway.report_count % REPORTS]
        report.seq, report.taken, report.held_ms = seen.newest_seq, seen.taken, now_ms - seen.newest_ms
        report.arrival_ms = math.floor(seen.newest_ms * run.far_clock * QUARTERS_PER_MS) / QUARTERS_PER_MS
        token = _token(gateway, gateway.report_count)
        submit(run.medium, now_ms, gateway.node, not gateway.uplink, gateway.report_bytes, token)
        gateway.report_count += 1


def take_report(run: Run, index: int, token: int, now_ms: float) -> None:
    """Back at the gateway."""
    gateway = run.gateways[index]
    path, report = gateway.path, gateway.reports[token % REPORTS]
    on_received(path, gateway.report_bytes)
    if token < gateway.report_count - REPORTS:
        return
    if not on_report(path, report.seq, report.taken, report.arrival_ms, report.held_ms, now_ms):
        return
    rtt_ms, scored = path.flight.rtt_ms[report.seq % FRAMES], now_ms >= run.warmup_ms
    first, end = _items(gateway, report.seq)
    for item in range(first, end):
        i = gateway.first + gateway.packer.item_loop[item % ITEMS]
        run.members[i].tally.acks += scored
        run.members[i].tally.rtt_ms += rtt_ms * scored
        if len(run.log[i]) > 0:
            run.log[i][int(run.cargo[index][item % ITEMS][2])].rtt_ms = rtt_ms
