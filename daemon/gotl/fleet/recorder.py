"""Records a daemon's traces to a folder, with no broker."""

import math
import re
import socket
import zlib
from functools import partial
from pathlib import Path
from typing import Any

from gotl.fleet.batcher import Batcher
from gotl.fleet.segments import MAX_SEGMENT_BYTES, SegmentLog
from gotl.receiver.service import ReceiverService
from gotl.sensor.service import SensorService
from gotl.service.config import SensorConfig
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import LoopSettings, Origin
from gotl_protocol.fleet.topics import NAME
from gotl_protocol.wire.values import LoopId

_BATCH_S = 1.0
_USUAL = {name: field.default for name, field in LoopSettings.model_fields.items()}


def daemon_name(service: SensorService | ReceiverService) -> str:
    """The same after a restart, and different for each daemon of a site on one host."""
    if isinstance(service.config, SensorConfig):
        name = f"sensor-{next(iter(service.config.loop_ids), service.config.gateway_name)}"
        return name if re.fullmatch(NAME, name) else f"sensor-{zlib.crc32(name.encode()):08x}"
    return f"receiver-{zlib.crc32(bytes(service.config.socket.absolute())):08x}"


def origin_of(service: SensorService | ReceiverService) -> Origin:
    config, link = service.config, service.link
    return Origin(
        config.fleet.site if config.fleet else "default",
        config.gateway_name if isinstance(config, SensorConfig) else None,
        "radio" if link.contended else "modem" if link.half_duplex else "ip",
    )


def settings_of(service: SensorService | ReceiverService, loop: LoopId) -> dict[str, Any] | None:
    """The fields of a sensor's `LoopSettings` that differ from the defaults."""
    if not isinstance(service, SensorService) or (source := service.loops.get(loop)) is None:
        return None
    own, profile, budget = source.settings, service.gateway.profile, service.gateway.budget
    parts = source.loop.signal.components if source.has_tolerance else ()
    values = {
        "guard": own.guard,
        "hold": profile.hold,
        "max_rate_hz": own.max_rate_hz if own.max_rate_hz < math.inf else None,
        "max_silence": own.max_silence,
        "heartbeat_ms": profile.heartbeat_ms,
        "limits": tuple(own.limits),  # an infinite one is written as null
        "codec": "codebook" if own.codec.shared else own.codec.name,
        "tolerance": min((part.tolerance for part in parts if part.tolerance), default=0.0),
        "priority": source.asked.get("priority", own.aims.priority),
        # That of a month moves all the time.
        "budget_kbit_s": float(f"{8 * budget.bytes_per_ms:.3g}") if budget.bytes_per_ms < math.inf else None,
        "max_frame_bytes": service.gateway.intake.dispatch.path.max_frame_bytes,
    }
    return {name: value for name, value in values.items() if value != _USUAL[name]}


class Recorder:
    name = "recording"

    def __init__(self, service: SensorService | ReceiverService, folder: Path) -> None:
        self._service, self._folder = service, folder

    async def start(self) -> None:
        service, config = self._service, self._service.config
        # With the host in the name, the folders of several gateways can be copied into one.
        name = re.sub(r"[^\w.-]", "_", socket.gethostname()) + "." + daemon_name(service)
        try:
            log = SegmentLog(self._folder, name, int(config.record_mb * 2**20), MAX_SEGMENT_BYTES)
        except OSError as error:
            message = f"cannot record to {self._folder}: {error.strerror}; choose another --record-dir"
            raise GotlError(message) from error
        self._batcher = Batcher(
            origin_of(service), partial(settings_of, service), _BATCH_S, log.append, service.report, None
        )
        service.rows.append(self._batcher.take)

    def status(self) -> dict[str, Any]:
        notes = [self._batcher.problem] if self._batcher.problem else []
        return {"folder": str(self._folder), "counters": dict(self._batcher.counters), "notes": notes}

    async def close(self) -> None:
        await self._batcher.finish()
