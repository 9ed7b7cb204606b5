"""The four clients: for each daemon, one that blocks and one for asyncio. All of them send and receive."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from time import monotonic
from typing import Any, Self, TypeVar, Unpack

from gotl.client.conversation import Address, Conversation, Loops, Waits, subscription
from gotl.client.lines import Fields
from gotl.client.messages import Event, Line, Loop, Receipt, Reply, Sample

T = TypeVar("T")
Item = Sample | Event | Receipt

_CONFIRM_S = 10.0


def _sample(x: Any, step: int | None, fields: Fields) -> Line:
    return {**fields, "step": step} if x is ... else {**fields, "x": x, "step": step}


class Blocking(Conversation):
    """Use it from one thread."""

    def send(self, x: Any = ..., step: int | None = None, **fields: Unpack[Fields]) -> Reply:
        """Give the daemon a sample: numbers as `x`, or anything that JSON can hold as `value`."""
        return _block(self._exchange([_sample(x, step, fields)], {})).reply()

    def send_many(
        self, samples: Iterable[Mapping[str, Any]], *, wait: bool = True, **common: Unpack[Fields]
    ) -> list[Reply]:
        """Give the daemon samples in one write, each a mapping of `send`'s arguments.

        Without `wait` there are no replies, and the next such call, or `receive`, raises any refusal.
        """
        return _block(self._send_many(samples, common, wait))

    def send_event(
        self,
        x: Any = ...,
        step: int | None = None,
        *,
        timeout_s: float = _CONFIRM_S,
        **fields: Unpack[Fields],
    ) -> Receipt:
        """Send a sample as an event, and wait to hear whether the far daemon has it."""
        return _block(self._send_event(_sample(x, step, fields), timeout_s))

    def receive(self, timeout_s: float | None = None) -> Item | None:
        """The next sample, event or receipt; None if there is none in time."""
        item = self._inbox.next(1000 * monotonic())
        return _block(self._receive(timeout_s)) if item is None else item

    def __iter__(self) -> Iterator[Item]:
        unread = self._inbox.next
        while True:
            if (item := unread(1000 * monotonic())) is not None or (item := self.receive()) is not None:
                yield item


class Asynchronous(Conversation):
    """The calls of `Blocking`, to be awaited. Tasks may share one, and may be cancelled."""

    async def send(self, x: Any = ..., step: int | None = None, **fields: Unpack[Fields]) -> Reply:
        return (await _await(self._exchange([_sample(x, step, fields)], {}))).reply()

    async def send_many(
        self, samples: Iterable[Mapping[str, Any]], *, wait: bool = True, **common: Unpack[Fields]
    ) -> list[Reply]:
        return await _await(self._send_many(samples, common, wait))

    async def send_event(
        self,
        x: Any = ...,
        step: int | None = None,
        *,
        timeout_s: float = _CONFIRM_S,
        **fields: Unpack[Fields],
    ) -> Receipt:
        return await _await(self._send_event(_sample(x, step, fields), timeout_s))

    async def receive(self, timeout_s: float | None = None) -> Item | None:
        item = self._inbox.next(1000 * monotonic())
        return await _await(self._receive(timeout_s)) if item is None else item

    async def __aiter__(self) -> AsyncIterator[Item]:
        unread = self._inbox.next
        while True:
            if (item := unread(1000 * monotonic())) is not None or (item := await self.receive()) is not None:
                yield item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class _AtSensor(Conversation):
    def __init__(
        self, path: Address, loop: Loop | None = None, *, subscribe: Loops = None, timeout_s: float = 1.0
    ) -> None:
        """`loop`: of samples that name none. `subscribe`: the commands to take; by default all, once asked for."""
        super().__init__(path, loop, b"" if subscribe is None else subscription(subscribe), timeout_s)


class _AtReceiver(Conversation):
    def __init__(
        self,
        path: Address,
        loops: Loops = None,
        *,
        gateways: str | Iterable[str] | None = None,
        timeout_s: float = 1.0,
    ) -> None:
        """`loops` and `gateways`: which to receive, by number, name or pattern; by default all."""
        super().__init__(path, None, subscription(loops, gateways), timeout_s)


class Sensor(_AtSensor, Blocking):
    """Gives samples to `gotl sensor`, and takes its commands."""


class AsyncSensor(_AtSensor, Asynchronous):
    """`Sensor` for asyncio."""


class Receiver(_AtReceiver, Blocking):
    """Takes samples from `gotl receiver`, and gives it commands."""


class AsyncReceiver(_AtReceiver, Asynchronous):
    """`Receiver` for asyncio."""


def _block(call: Waits[T]) -> T:
    try:
        while True:
            connection, deadline_s = next(call)
            connection.wait(deadline_s)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        call.close()


async def _await(call: Waits[T]) -> T:
    try:
        while True:
            connection, deadline_s = next(call)
            await connection.ready(deadline_s)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        call.close()
