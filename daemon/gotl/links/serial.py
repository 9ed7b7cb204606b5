"""Links on a serial port: the port, the clock and the listener round a conversation that has none of them.

One task owns opening and reopening. The port is never reopened for a quiet radio, since opening may reset it.
"""

import asyncio
from collections.abc import Hashable, Mapping
from dataclasses import asdict
from typing import cast

from gotl.links.base import LinkListener
from gotl.links.serial_port import Port, PortError, open_device
from gotl.links.serial_url import BridgeSettings, ModemSettings
from gotl.runtime.clock import clock_ms
from gotl.runtime.tasks import is_set_within
from gotl_protocol.radio import bridge
from gotl_protocol.radio.host import BridgeHost
from gotl_protocol.radio.line import TICK_MS, Arrived, Finished, SerialConversation

_REOPEN_S = 0.2


class SerialLink:
    _listener: LinkListener

    def __init__(
        self,
        settings: BridgeSettings | ModemSettings,
        conversation: SerialConversation,
        baud: int,
        rtscts: bool,
    ) -> None:
        """The port is opened with `baud` and `rtscts`."""
        self._settings = settings
        self._conversation = conversation
        self._baud, self._rtscts = baud, rtscts
        self._port: Port | None = None
        self._task: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    async def start(self, listener: LinkListener) -> None:
        self._listener = listener
        self._task = asyncio.create_task(self._keep_open())

    async def close(self) -> None:
        if self._task is None:
            return
        # Not a cancellation, which would abandon a descriptor in the thread that is opening it.
        self._closing.set()
        if self._port is not None:
            self._port.abort()
        await self._task

    def send(self, frame: bytes, token: int, peer: Hashable = None) -> bool:
        return self._conversation.send(frame, token, cast(int | None, peer), clock_ms())

    def try_elsewhere(self) -> None:
        return

    def describe(self) -> Mapping[str, object]:
        return {"kind": "serial", **asdict(self._settings), **self._conversation.describe()}

    async def _keep_open(self) -> None:
        path = self._settings.device
        while not self._closing.is_set():
            try:
                device = await asyncio.to_thread(open_device, path, self._baud, self._rtscts)
                try:
                    await self._serve(Port(device, self._on_data, self._on_writable))
                finally:
                    await asyncio.to_thread(device.release)
            except PortError as error:
                self._set_state(error.state, str(error))
            await is_set_within(self._closing, _REOPEN_S)
        self._set_state("closed", f"closed {path}")

    async def _serve(self, port: Port) -> None:
        self._port = port
        try:
            if not self._closing.is_set():
                self._conversation.on_open(port, clock_ms())
                self._tell()
                while not await is_set_within(port.lost, TICK_MS / 1000):
                    self._conversation.on_tick(clock_ms())
                    self._tell()
        finally:
            port.abort()
        if not self._closing.is_set():
            self._set_state("missing", f"lost {self._settings.device}: check the radio's cable and power")

    def _on_data(self, data: bytes) -> None:
        self._conversation.on_data(data, clock_ms())
        self._tell()

    def _on_writable(self) -> None:
        self._conversation.on_writable(clock_ms())

    def _set_state(self, state: str, detail: str) -> None:
        self._conversation.set_state(state, detail)
        self._tell()

    def _tell(self) -> None:
        events = self._conversation.events
        while events:
            event = events.popleft()
            try:
                if isinstance(event, Arrived):
                    self._listener.on_frame(*event)
                elif isinstance(event, Finished):
                    self._listener.on_done(*event)
                elif not self._closing.is_set():
                    self._listener.on_link(*event)
            except Exception as error:
                # A bug in the listener must not leave the link dead and still calling itself up.
                context = {"message": f"the listener on {self._settings.device} failed", "exception": error}
                asyncio.get_running_loop().call_exception_handler(context)


class BridgeLink(SerialLink):
    """IEEE 802.15.4 through a board with gotl's firmware. Peers are radio addresses."""

    max_frame_bytes = bridge.MAX_FRAME_BYTES
    overhead_bytes = 0
    contended = reports_done = True
    half_duplex = False

    def __init__(self, settings: BridgeSettings) -> None:
        wanted = bridge.Configure(
            settings.channel, settings.pan, settings.address, settings.power, settings.baud, settings.retries
        )
        super().__init__(
            settings, BridgeHost(settings.device, wanted, settings.peer), bridge.BOOT_BAUD, False
        )
