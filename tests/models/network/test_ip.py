import math

import numpy as np
import pytest

from gotl_models.compiled import kernel, pack
from gotl_models.network import ip
from gotl_models.network.capacity import Capacity, capacity_of, mean_kbit_s
from gotl_models.network.ip_emulator import Route
from gotl_models.network.spec import load_network

PLAIN = load_network("narrow").changed(rate_kbit_s=80, delay_ms=10, jitter_ms=0)  # 10 bytes a millisecond


def arrivals(network, times_ms, size=72, uplink=True):
    """When each datagram arrived, by its index."""
    route, arrived = Route(network, 1), {}
    for index, at_ms in enumerate(times_ms):
        route.send(at_ms, 0, uplink, size, lambda i=index: arrived.update({i: route.link.out.time_ms}))
    route.run_until(times_ms[-1] + 60_000)
    return arrived


def test_datagrams_pay_their_headers_wait_their_turn_and_overflow_the_buffer():
    route = Route(PLAIN.changed(buffer_bytes=300), 0)
    waits = []
    for gateway in range(4):
        route.send(0, gateway, True, 72, lambda: None)
        waits.append(route.link.queue_ms)
    assert waits == pytest.approx([0, 10, 20, math.nan], nan_ok=True)
    assert (route.link.up.sent_bytes, route.link.up.arrived_bytes, route.link.up.overflows) == (400, 300, 1)
    assert arrivals(PLAIN, [0, 0, 100]) == pytest.approx({0: 20, 1: 30, 2: 120})


def test_the_way_back_has_only_the_delay_unless_it_is_given_a_rate():
    assert arrivals(PLAIN, [0, 0], uplink=False) == pytest.approx({0: 10, 1: 10})
    assert arrivals(PLAIN.changed(back_kbit_s=8), [0, 0], uplink=False) == pytest.approx({0: 110, 1: 210})


def test_a_schedule_repeats_and_a_stall_holds_what_it_has():
    network = PLAIN.changed(schedule=[[1, 80], [1, 0], [1, 8]])
    assert arrivals(network, [995, 2500, 3000]) == pytest.approx({0: 2060, 1: 2610, 2: 3020})
    route = Route(network, 0)
    for at_ms, stalled in ((0, False), (995, True), (2500, False), (4500, True)):
        route.send(at_ms, 0, True, 72, lambda: None)
        assert route.link.stalled == stalled


def test_a_trace_is_found_beside_its_file_and_scaled(tmp_path):
    (tmp_path / "drive.up").write_bytes(b"\xef\xbb\xbf10\r\n10\r\n\r\n50\r\n")
    (tmp_path / "n.toml").write_text('base = "narrow"\ntrace = "drive.up"\nscale = 0.1\njitter_ms = 0')
    network = load_network(str(tmp_path / "n.toml"))
    assert mean_kbit_s(capacity_of(network)) == pytest.approx(72)
    assert arrivals(network, [0] * 4, size=122) == pytest.approx({0: 21.5, 1: 22, 2: 62, 3: 71.5})


def test_loss_is_random_or_comes_in_bursts():
    times = range(0, 200_000, 20)
    for changes, after_loss in (({"loss": 0.3}, 0.3), ({"burst_share": 0.3, "burst_ms": 200}, 0.9)):
        arrived = arrivals(PLAIN.changed(**changes), times)
        lost = np.array([index not in arrived for index in range(len(times))])
        assert lost.mean() == pytest.approx(0.3, abs=0.04)
        assert lost[1:][lost[:-1]].mean() == pytest.approx(after_loss, abs=0.03)


@pytest.mark.parametrize("reorder", [False, True])
def test_jitter_reorders_only_if_asked(reorder):
    order = list(arrivals(PLAIN.changed(jitter_ms=50, reorder=reorder), range(0, 2000, 20)))
    assert (order != sorted(order)) == reorder


def test_blackouts_repeat_and_a_route_gets_longer():
    network = PLAIN.changed(blackout_at_s=1, blackout_s=1, blackout_every_s=3, reroute_at_s=3, reroute_ms=40)
    assert arrivals(network, range(0, 6000, 1000)) == pytest.approx({0: 20, 2: 2020, 3: 3060, 5: 5060})


@pytest.mark.parametrize(("off_s", "share"), [(0, 0.5), (3, 0.125)])
def test_cross_traffic_takes_its_share_of_the_line(off_s, share):
    route, busy = Route(PLAIN.changed(cross_kbit_s=40, cross_off_s=off_s), 2), []
    for at_ms in range(0, 2_000_000, 137):
        route.run_until(at_ms)
        busy.append(route.link.up.free_ms > at_ms)
    assert np.mean(busy) == pytest.approx(share, rel=0.15)


def test_bulk_flows_fill_line_and_buffer_share_them_and_stop():
    route, waits = Route(PLAIN.changed(rate_kbit_s=800, buffer_bytes=30_000, bulk_flows=2, bulk_s=100), 0), []
    for at_ms in range(0, 100_000, 100):
        route.run_until(at_ms)
        waits.append(route.link.up.free_ms - at_ms)
    first, second = (flow.arrived_bytes for flow in route.link.bulk[:2])
    assert first + second == pytest.approx(10_000_000, rel=0.02)
    assert 0.5 < first / second < 2
    assert 150 < np.median(waits) < 300
    route.run_until(102_000)
    assert route.next_event_ms == math.inf


def test_a_flood_is_dropped_and_counted_once_the_pool_is_full():
    assert len(arrivals(PLAIN, [0] * 5000, uplink=False)) == ip.MAX_DATAGRAMS


def drive(links, capacity):
    link, total_ms = links[0], 0.0
    for step in range(2000):
        while ip.next_event_ms(link) <= 5.0 * step:
            if ip.advance(link, capacity):
                total_ms += link.out.time_ms
        ip.submit(link, capacity, 5.0 * step, 0, step % 3 > 0, 200, step)
    return total_ms


def test_compiled_and_plain_agree():
    network = load_network("wifi").changed(bulk_flows=1)
    capacity = capacity_of(network)
    fast = kernel(drive)(pack([ip.new_link(network, 3)]), Capacity(*map(np.array, capacity)))
    assert fast == pytest.approx(drive([ip.new_link(network, 3)], capacity), rel=1e-12)
