"""The part of a codebook file that a daemon needs, and the codec that sends its symbols."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gotl_protocol.codecs.floats import CODEC_ID_BYTES, MAX_PAYLOAD_BYTES, CodecError

FORMAT = 1
MAX_SYMBOLS = 2**16


class Encoders(BaseModel):
    """One table that all agents share, or one for each: the symbol of each observation, or -1 for none."""

    model_config = ConfigDict(frozen=True)

    format: int
    symbols: list[Annotated[int, Field(ge=1, le=MAX_SYMBOLS)]] = Field(min_length=1)
    encoders: list[Annotated[list[int], Field(min_length=1)]]

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, given: Any) -> Any:
        version = given.get("format") if isinstance(given, dict) else None
        if not isinstance(version, int) or version < 1:
            raise ValueError("this is not a codebook; write one with 'gotl codebook learn'")
        if version > FORMAT:
            raise ValueError(
                f"codebook format {version} is newer than this gotl reads ({FORMAT}); upgrade gotl"
            )
        return given

    @model_validator(mode="after")
    def _check_tables(self) -> Self:
        if len(self.encoders) != len(self.symbols):
            raise ValueError("'symbols' and 'encoders' must be equally long")
        for symbols, table in zip(self.symbols, self.encoders, strict=True):
            if min(table) < -1 or max(table) >= symbols:
                raise ValueError(f"an encoder of {symbols} symbols may hold only -1 to {symbols - 1}")
        return self


class SymbolCodec:
    """Observations go in and symbols come out.

    With a shared table, `x` is any number of observations. With a table for each agent it is pairs of an agent,
    counted from 1, and its observation; and the receiver gets pairs of agent and symbol.
    """

    def __init__(self, book: Encoders) -> None:
        self._tables = book.encoders
        self._paired = len(book.encoders) > 1
        self._meanings = [
            (agent, symbol) if self._paired else (symbol,)
            for agent, symbols in enumerate(book.symbols, 1)
            for symbol in range(symbols)
        ]
        self._offsets = [sum(book.symbols[:agent]) for agent in range(len(book.symbols))]
        self._radix = max(len(self._meanings), 2)
        self.id = hashlib.sha256(repr((book.symbols, book.encoders)).encode()).digest()[:CODEC_ID_BYTES]
        self.name = f"codebook {self.id.hex()[:8]}"
        items, largest = 0, self._radix
        while largest < 256**MAX_PAYLOAD_BYTES:
            items, largest = items + 1, (largest + 1) * self._radix
        self.max_length = items * (1 + self._paired)

    def encode(self, values: Sequence[float]) -> bytes:
        if not 1 <= len(values) <= self.max_length:
            raise CodecError(f"x has {len(values)} components, but {self.name} holds 1 to {self.max_length}")
        if not self._paired:
            digits = [self._digit(1, observation) for observation in values]
        elif len(values) % 2:
            raise CodecError(f"{self.name} has a table for each agent; send x as [agent, observation]")
        else:
            digits = list(map(self._digit, values[::2], values[1::2]))
        # Digits count from 1, so the number also tells how many there are, and no bit is spent on padding.
        number = 0
        for digit in digits:
            number = number * self._radix + digit + 1
        return number.to_bytes((number.bit_length() + 7) // 8)

    def _digit(self, agent: float, observation: float) -> int:
        if agent % 1 or not 1 <= agent <= len(self._tables):
            raise CodecError(f"{self.name} has agents 1 to {len(self._tables)}, not {agent:g}")
        table = self._tables[int(agent) - 1]
        if observation % 1 or not 0 <= observation < len(table) or table[int(observation)] < 0:
            raise CodecError(f"{self.name} has no observation {observation:g}; send one of its task's")
        return self._offsets[int(agent) - 1] + table[int(observation)]

    def decode(self, payload: bytes) -> Sequence[float]:
        number, digits = int.from_bytes(payload), []
        while number:
            number, digit = divmod(number - 1, self._radix)
            digits.append(digit)
        if not digits or max(digits) >= len(self._meanings):
            raise CodecError(f"the payload is not a list of symbols of {self.name}")
        return [value for digit in reversed(digits) for value in self._meanings[digit]]
