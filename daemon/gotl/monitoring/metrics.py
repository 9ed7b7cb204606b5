"""Prometheus metrics, made from the status when they are scraped, so that they cost a sample nothing."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gotl.links.dispatch import split_address
from gotl.monitoring.events import detailed
from gotl.monitoring.survey import Survey
from gotl_protocol.errors import GotlError

_SCRAPE_TIMEOUT_S = 5.0
_MAX_SCRAPERS = 8
_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
    b"Content-Length: %d\r\nConnection: close\r\n\r\n"
)

# Key in the status: name after "gotl_", and help. A name ending in _total is a counter; one ending in
# _seconds comes from milliseconds; a value that is a table gets the label `reason`.
DAEMON_METRICS = {
    "healthy": ("healthy", "1 if gotl status would exit with 0."),
    "link.up": ("link_up", "1 if the link can send."),
    "link.drops": ("link_drops_total", "Frames that the link dropped."),
    "link.radio.counters": ("radio_events_total", "The radio's own counters."),
    "bad_frames": ("bad_frames_total", "Frames that were ignored."),
    "loop_states": ("loops", "Loops, by their state, or by why they are stale."),
    "gateway_states": ("gateways", "Gateways that have a session, by their state."),
    "beyond_tolerance": ("loops_beyond_tolerance", "Loops that the link cannot hold within their tolerance."),
    "path.rate_bit_s": (
        "path_rate_bits_per_second",
        "What the link is found to carry, once it has been full.",
    ),
    "path.queue_ms": ("path_queue_seconds", "Delay above the least."),
    "path.price": ("path_price", "The worth that a sample needs; zero while the link has room."),
    "path.sent_bytes": ("path_sent_bytes_total", "Sent in this session, with the link's headers."),
    "path.received_bytes": (
        "path_received_bytes_total",
        "Received in this session, with the link's headers.",
    ),
    "budget.used_bytes": ("budget_used_bytes", "Of this month's budget; for a rate, since start."),
    "budget.forecast_bytes": ("budget_forecast_bytes", "For the whole month."),
    "apps.lines_shed": ("app_lines_shed_total", "Old samples that were skipped to keep up with the apps."),
    "apps.events_dropped": ("app_events_dropped_total", "Events that no app read."),
    "stalls": ("stalls_total", "Times that the process stood still."),
    "log_lines_dropped": ("log_lines_dropped_total", "Log lines that were not written."),
    "apps.connected": ("apps_connected", "Open connections on the app socket."),
    "apps.bad_lines": ("app_bad_lines_total", "Lines that were answered with an error."),
    "apps.replies_dropped": ("app_replies_dropped_total", "Replies to apps that did not read."),
    "apps.samples_skipped": ("app_samples_skipped_total", "Samples that a slow controller missed."),
    "apps.turned_away": ("apps_turned_away_total", "Connections closed for being too many."),
    "fleet.connected": ("broker_up", "1 if the daemon is connected to its broker."),
    "fleet.spooled_batches": ("spooled_batches", "Batches of traces that the trainer has not signed for."),
    "fleet.counters": ("traces_total", "Trace rows and batches, by what became of them."),
    "fleet.refused": ("messages_refused_total", "Messages from the broker that were ignored."),
}
LOOP_METRICS = {
    "healthy": ("loop_healthy", "1 if the loop has no problem."),
    "samples": ("samples_total", "Samples from the app."),
    "admitted": ("admitted_total", "Samples taken for sending."),
    "dropped": ("dropped_total", "Samples dropped by choice."),
    "guard_trips": ("guard_trips_total", "Samples on which the guard tripped."),
    "frames": ("frames_total", "Frames sent by a sensor, or accepted by a receiver."),
    "delivered": ("delivered_total", "Frames confirmed to a sensor, or samples delivered by a receiver."),
    "lost": ("lost_total", "Frames lost on the way."),
    "ack_timeouts": ("ack_timeouts_total", "Requests for an ACK that were not answered in time."),
    "handshakes": ("handshakes_total", "Sessions begun."),
    "outages": ("outages_total", "Times that the loop went stale."),
    "loss": ("loss_ratio", "Share of frames lost: lately at a sensor, since start at a receiver."),
    "rtt_ms": ("rtt_seconds", "Round trip: smoothed at a sensor, the least at a receiver."),
    "last_ack_ms": ("last_ack_age_seconds", "Time since the last ACK."),
    "last_sample_ms": ("last_sample_age_seconds", "Time since the app's last sample."),
    "last_heard_ms": ("last_heard_age_seconds", "Time since the sensor's last frame."),
    "age_ms": ("sample_age_seconds", "Age of the newest delivered sample."),
    "shadow.admitted": ("shadow_admitted_total", "Samples that the shadow policy would have admitted."),
    "shadow.disagreed": ("shadow_disagreed_total", "Samples on which the shadow policy differed."),
}


class _Families(list[Metric], Collector):
    def collect(self) -> Iterator[Metric]:
        return iter(self)


class Metrics:
    """Served on the event loop, a family at a time.

    The library's own server renders in a thread, and the fight for the interpreter lock would cost a
    receiver with many loops its frames.
    """

    name = "metrics"

    def __init__(self, address: str, survey: Survey, detailed_loops: int) -> None:
        self._address = address
        self._survey = survey
        self._detailed_loops = detailed_loops
        self._process = ProcessCollector(registry=None)
        self._scrapers = 0
        self._most_lost: dict[tuple[str, ...], float] = {}

    async def start(self) -> None:
        try:
            self._server = await asyncio.start_server(self._answer, *split_address(self._address))
        except OSError as error:
            raise GotlError(
                f"cannot serve metrics on {self._address}: {error.strerror}; choose another --metrics"
            ) from error

    def status(self) -> dict[str, Any]:
        return {"address": self._address}

    async def close(self) -> None:
        self._server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._scrapers += 1
        try:
            if self._scrapers <= _MAX_SCRAPERS:
                async with asyncio.timeout(_SCRAPE_TIMEOUT_S):
                    await reader.readuntil(b"\r\n\r\n")
                    parts = []
                    for family in self._families(await self._status()):
                        parts.append(generate_latest(_Families([family])))
                        await asyncio.sleep(0.001)
                    writer.writelines([_HEAD % sum(map(len, parts)), *parts])
                    writer.close()
                    await writer.wait_closed()
        except (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            pass  # the scraper left, was too slow or sent no HTTP; or the daemon is stopping
        finally:
            self._scrapers -= 1
            writer.transport.abort()

    async def _status(self) -> dict[str, Any]:
        """With only the loops that have series of their own."""
        named = 0

        def keep(loops: list[dict[str, Any]]) -> list[dict[str, Any]]:
            nonlocal named
            kept = detailed(((loop["loop"], loop) for loop in loops), self._detailed_loops - named)
            named += sum(isinstance(loop["loop"], str) for loop in kept)
            return kept

        steps = self._survey(keep)
        while (status := next(steps)) is None:
            await asyncio.sleep(0)
        return status

    def _families(self, status: dict[str, Any]) -> Iterator[Metric]:
        role = {"role": status["role"]}
        # The number 1 and the name "1" have the same label, and Prometheus takes a series only once.
        by_label = {(str(loop["loop"]), loop.get("from")): loop for loop in reversed(status["loops"])}
        loops = [
            (role | {"loop": name} | ({"from": gateway} if gateway else {}), loop)
            for (name, gateway), loop in reversed(by_label.items())
        ]
        status["gateway_states"] = Counter(gateway["state"] for gateway in status.get("gateways", ()))
        series = {tuple(labels.values()) for labels, _ in loops}
        self._most_lost = {labels: count for labels, count in self._most_lost.items() if labels in series}
        for metrics, sources in ((DAEMON_METRICS, [(role, status)]), (LOOP_METRICS, loops)):
            for key, (name, summary) in metrics.items():
                family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                metric = family(f"gotl_{name}", summary)
                for labels, source in sources:
                    self._add(metric, f"gotl_{name}", labels, _look_up(source, key))
                if metric.samples:
                    yield metric
        info = GaugeMetricFamily("gotl_loop_info", "The loop's state and, at a sensor, its model.")
        for labels, loop in loops:
            info.add_sample(info.name, labels | {"state": loop["state"], "model": loop.get("model", "")}, 1)
        yield info
        yield from self._process.collect()

    def _add(self, metric: Metric, name: str, labels: dict[str, str], value: Any) -> None:
        if isinstance(value, Mapping):
            for reason, count in value.items():
                metric.add_sample(name, labels | {"reason": reason}, count)
        elif value is not None:
            if name == "gotl_lost_total":
                # A frame that was only overtaken is taken off the count, which Prometheus would read as a reset.
                series = tuple(labels.values())
                value = self._most_lost[series] = max(value, self._most_lost.get(series, 0))
            metric.add_sample(name, labels, value / 1000 if name.endswith("_seconds") else value)


def _look_up(source: Any, key: str) -> Any:
    for part in key.split("."):
        source = source.get(part) if source else None
    return source
