"""Records a daemon's traces to a folder, with no broker."""

import re
import socket
import zlib
from pathlib import Path
from typing import Any

from gotl.fleet.batcher import Batcher
from gotl.fleet.segments import MAX_SEGMENT_BYTES, SegmentLog
from gotl.receiver.service import ReceiverService
from gotl.runtime.config import SensorConfig
from gotl.sensor.service import SensorService
from gotl_protocol.errors import GotlError

_BATCH_S = 1.0


def daemon_name(service: SensorService | ReceiverService) -> str:
    """The same after a restart, and different for each daemon of a site on one host."""
    if isinstance(service.config, SensorConfig):
        return f"sensor-{service.config.loop_ids[0]}"
    return f"receiver-{zlib.crc32(bytes(service.config.socket.absolute())):08x}"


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
        site = config.fleet.site if config.fleet else "default"
        self._batcher = Batcher(site, _BATCH_S, log.append, service.report, None)
        service.rows.append(self._batcher.take)

    def status(self) -> dict[str, Any]:
        notes = [self._batcher.problem] if self._batcher.problem else []
        return {"folder": str(self._folder), "counters": dict(self._batcher.counters), "notes": notes}

    async def close(self) -> None:
        await self._batcher.finish()
