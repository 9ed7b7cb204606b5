"""The connection to the broker, kept up for ever. This is the only module that knows the MQTT library."""

import asyncio
import contextlib
import logging
import math
import random
import secrets
import ssl
import time
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any

import aiomqtt

from gotl.fleet.keys import read_public_key
from gotl.monitoring.events import Report
from gotl.runtime.credentials import readable
from gotl.runtime.files import why_unreadable
from gotl.runtime.tasks import first_of
from gotl.service.fleet_config import BrokerConfig, FleetConfig, parse_broker
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.messages import BadMessage, Order, open_signed
from gotl_protocol.fleet.topics import order_topic

BusError = aiomqtt.MqttError

_TIMEOUT_S = 10.0
_SLOW_BYTES_PER_S = 50_000
_RETRY_S = (0.25, 8.0)
_BRIEF_S = 15.0
_BRIEF_SESSIONS = 4

_SILENT = logging.Logger("mqtt", logging.CRITICAL + 1)  # what matters of it reaches us as BusError


class BrokerSession:
    """One connection. Its calls raise `BusError`."""

    def __init__(self, client: aiomqtt.Client) -> None:
        self._client = client

    async def send(self, topic: str, payload: bytes) -> None:
        """At most once. A broker's own confirmation would prove nothing: it confirms what its ACL drops."""
        await self._client.publish(topic, payload)

    async def retain(self, topic: str, payload: bytes) -> None:
        await self._client.publish(topic, payload, qos=1, retain=True)

    async def subscribe(self, topics: Iterable[str]) -> None:
        await self._client.subscribe([(topic, 0) for topic in topics])

    async def unsubscribe(self, topic: str) -> None:
        await self._client.unsubscribe(topic)


class Bus:
    def __init__(
        self, config: BrokerConfig, user: str, client_id: str, report: Report, max_queued: int
    ) -> None:
        """Reads the password and the certificates now, so that a fault in them stops the start."""
        self.up = False
        self.problem = ""
        self._url = config.broker
        self._report = report
        host, port, tls = parse_broker(self._url)
        self._options: dict[str, Any] = {
            "hostname": host,
            "port": port,
            "username": user,
            "password": read_password(config),
            "identifier": client_id,
            "tls_context": tls_context(config) if tls else None,
            "keepalive": config.keepalive_s,
            "timeout": _TIMEOUT_S,
            "max_queued_incoming_messages": max_queued,
            "logger": _SILENT,
        }

    async def run(
        self,
        serve: Callable[[BrokerSession], Coroutine[Any, Any, None]],
        on_message: Callable[[str, bytes], None],
        will: tuple[str, bytes] | None = None,
    ) -> None:
        """Call `serve` for each connection, and cancel it when that is lost. Ends when `serve` returns."""
        wait_s, brief = _RETRY_S[0], 0
        while True:
            began_s = time.monotonic()
            try:
                return await self.once(serve, on_message, will)
            except BusError as error:
                problem = self.explain(error)
            if self.up:
                brief = brief + 1 if time.monotonic() - began_s < _BRIEF_S else 0
                problem = f"lost the broker {self._url}"
                if brief < _BRIEF_SESSIONS:
                    wait_s = _RETRY_S[0]
                else:
                    problem += " again and again; check that no other daemon has this gateway name and loop"
            if problem != self.problem:
                self._report("broker_down", problem=problem)
            self.up, self.problem = False, problem
            await asyncio.sleep(wait_s * random.uniform(0.5, 1))
            wait_s = min(2 * wait_s, _RETRY_S[1])

    async def once(
        self,
        serve: Callable[[BrokerSession], Coroutine[Any, Any, None]],
        on_message: Callable[[str, bytes], None],
        will: tuple[str, bytes] | None = None,
    ) -> None:
        async def listen() -> None:
            async for message in client.messages:
                on_message(message.topic.value, message.payload)

        # A client that is used again does not wait for the broker's answer, and so misses a refusal.
        client = aiomqtt.Client(**self._options, will=will and aiomqtt.Will(*will, qos=1, retain=True))
        async with client:
            self.up, self.problem = True, ""
            self._report("broker_up", broker=self._url)
            await first_of(listen(), serve(BrokerSession(client)))

    async def retain_large(self, topic: str, payload: bytes) -> bool:
        """Retain `payload`, and say whether the broker gives it back. Raises `BusError` if it is out of reach.

        It takes a connection of its own: on the usual one, pings and receipts would wait behind the upload
        until the keepalive hung up.
        """
        patience_s = _TIMEOUT_S + len(payload) / _SLOW_BYTES_PER_S
        own: dict[str, Any] = {
            "identifier": f"{self._options['identifier']}:upload",
            "keepalive": math.ceil(patience_s),
        }
        client, echo = aiomqtt.Client(**self._options | own), asyncio.Event()

        async def listen() -> None:
            async for message in client.messages:
                if message.payload == payload:
                    echo.set()

        async def upload() -> None:
            await client.publish(topic, payload, qos=1, retain=True, timeout=patience_s)
            await client.subscribe(topic)
            await asyncio.wait_for(echo.wait(), patience_s)

        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(client)
            # A broker drops what is too large or not allowed, or hangs up.
            with contextlib.suppress(BusError, TimeoutError):
                await first_of(listen(), upload())
            with contextlib.suppress(BusError):
                await stack.aclose()
        return echo.is_set()

    def explain(self, error: BusError) -> str:
        text = str(error)
        if "authorized" in text or "password" in text:
            user = self._options["username"]
            return (
                f"the broker {self._url} refuses the user {user!r}; check its password file and password_file"
            )
        if "CERTIFICATE" in text:
            return f"cannot trust the broker {self._url} ({text}); check ca_file and the host's name"
        return (
            f"cannot reach the broker {self._url} ({text}); check its address, and mqtt:// against mqtts://"
        )


async def check_broker(config: FleetConfig) -> str:
    """Log in as the gateway and look for the trainer's order. Return a line for people, or raise GotlError."""
    key, topic = read_public_key(config.trainer_key_file), order_topic(config.site)
    orders: asyncio.Queue[bytes] = asyncio.Queue()
    found: list[bytes] = []

    async def look(session: BrokerSession) -> None:
        await session.subscribe([topic])
        with contextlib.suppress(TimeoutError):
            found.append(await asyncio.wait_for(orders.get(), 1.0))

    bus = Bus(config, config.gateway, f"gotl-check-{secrets.token_hex(4)}", lambda event, **_: None, 4)
    try:
        await bus.once(look, lambda _, payload: orders.put_nowait(payload))
        if not found:
            return (
                f"{config.broker} accepts {config.gateway}, but holds no order for the site {config.site} yet"
            )
        open_signed(Order, key, topic, found[0])
    except BusError as error:
        raise GotlError(bus.explain(error)) from error
    except BadMessage as error:
        remedy = "; copy the trainer's trainer.pub again" if error.why == "unsigned" else ""
        raise GotlError(f"the order at {config.broker} is refused: {error}{remedy}") from error
    return f"{config.broker} accepts {config.gateway}, and the order of site {config.site} is the trainer's"


def read_password(config: BrokerConfig) -> str | None:
    if config.password_file is None:
        return None
    try:
        return readable(config.password_file).read_text("utf-8-sig").strip("\r\n")
    except (OSError, UnicodeError) as error:
        raise GotlError(f"cannot read password_file {config.password_file}: {error}") from error


def tls_context(config: BrokerConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
    except OSError as error:
        why = why_unreadable(config.ca_file or Path(), error)
        raise GotlError(f"cannot read a PEM certificate from ca_file {config.ca_file}: {why}") from error
    if config.client_cert_file and config.client_key_file:
        try:
            # An empty passphrase, or OpenSSL would ask for one at a terminal that is not there.
            context.load_cert_chain(config.client_cert_file, readable(config.client_key_file), "")
        except OSError as error:
            raise GotlError(
                f"cannot use {config.client_cert_file} with {config.client_key_file}: {error}; "
                "give a PEM certificate and its key, without a passphrase"
            ) from error
    return context
