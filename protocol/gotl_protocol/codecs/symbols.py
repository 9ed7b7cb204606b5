"""The part of a codebook file that a daemon needs, and the codec that sends its symbols."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gotl_protocol.codecs.floats import Codec, CodecError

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


class SymbolCodec(Codec):
    """Observations go in and symbols come out.

    With a shared table, `x` is any number of observations. With a table for each agent it is pairs of an agent,
    counted from 1, and its observation; and the receiver gets pairs of agent and symbol.
    """

    shared = True

    def __init__(self, book: Encoders) -> None:
        self._tables = book.encoders
        digest = hashlib.sha256(repr((book.symbols, book.encoders)).encode()).hexdigest()
        self.name = f"codebook {digest[:8]}"

    def apply(self, values: Sequence[float]) -> Sequence[float]:
        if len(self._tables) == 1:
            return [self._symbol(1, observation) for observation in values]
        if len(values) % 2:
            raise CodecError(f"{self.name} has a table for each agent; send x as [agent, observation]")
        pairs = zip(values[::2], values[1::2], strict=True)
        return [each for agent, seen in pairs for each in (int(agent), self._symbol(agent, seen))]

    def _symbol(self, agent: float, observation: float) -> int:
        if agent % 1 or not 1 <= agent <= len(self._tables):
            raise CodecError(f"{self.name} has agents 1 to {len(self._tables)}, not {agent:g}")
        table = self._tables[int(agent) - 1]
        if observation % 1 or not 0 <= observation < len(table) or table[int(observation)] < 0:
            raise CodecError(f"{self.name} has no observation {observation:g}; send one of its task's")
        return table[int(observation)]
