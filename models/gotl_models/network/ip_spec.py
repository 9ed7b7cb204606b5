"""What the file of an IP link holds."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gotl.runtime.tomlfile import Table, toml_value, validate

FORMAT = 2
MAX_BULK_FLOWS = 8
RATE_KEYS = ("rate_kbit_s", "schedule", "trace")

_MAX_KBIT_S = 1_000_000
_DAY_S = 86_400

Rate = Annotated[float, Field(ge=0.1, le=_MAX_KBIT_S)]
DelayMs = Annotated[float, Field(ge=0, le=2000)]
Seconds = Annotated[float, Field(ge=0, le=_DAY_S)]
Share = Annotated[float, Field(ge=0, le=1)]
Stage = tuple[Annotated[float, Field(ge=0.001, le=_DAY_S)], Annotated[float, Field(ge=0, le=_MAX_KBIT_S)]]


class IpNetwork(Table):
    """One first-in first-out bottleneck that all gateways share on their way to the receiver."""

    format: Literal[2] = 2
    kind: Literal["ip"] = "ip"
    description: str = ""
    tick_jitter_ms: float = Field(0.1, ge=0, le=500)

    # The line's rate: exactly one of these three. A schedule is pairs of seconds and kbit/s, and repeats.
    rate_kbit_s: Rate | None = None
    schedule: tuple[Stage, ...] | None = Field(None, min_length=1, max_length=10_000)
    trace: str | None = None
    scale: float = Field(1.0, ge=0.001, le=1000)
    start_s: Seconds = 0.0
    buffer_bytes: int = Field(16_000, ge=100, le=100_000_000)
    bucket_bytes: int = Field(0, ge=0, le=100_000_000)
    back_kbit_s: Rate | None = None

    # Each way.
    delay_ms: DelayMs = 0.0
    jitter_ms: DelayMs = 0.0
    reorder: bool = False
    loss: Share = 0.0
    burst_share: float = Field(0.0, ge=0, lt=1)
    burst_ms: float = Field(100.0, gt=0, le=3_600_000)
    burst_loss: Share = 1.0

    blackout_at_s: Seconds = 0.0
    blackout_s: Seconds = 0.0
    blackout_every_s: Seconds = 0.0
    reroute_at_s: Seconds = 0.0
    reroute_ms: float = Field(0.0, ge=-2000, le=2000)

    # Other traffic through the bottleneck.
    cross_kbit_s: float = Field(0.0, ge=0, le=100_000)
    cross_bytes: int = Field(1000, ge=40, le=1500)
    cross_on_s: float = Field(1.0, ge=0.001, le=_DAY_S)
    cross_off_s: Seconds = 0.0
    bulk_flows: int = Field(0, ge=0, le=MAX_BULK_FLOWS)
    bulk_at_s: Seconds = 0.0
    bulk_s: Seconds | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(getattr(self, key) is not None for key in RATE_KEYS) != 1:
            raise ValueError("give exactly one of rate_kbit_s, schedule and trace")
        if self.schedule and not any(rate for _, rate in self.schedule):
            raise ValueError("schedule: every rate is zero, so nothing would ever be carried")
        if self.delay_ms + self.reroute_ms < 0:
            raise ValueError("reroute_ms takes away more than delay_ms")
        if 0 < self.blackout_every_s <= self.blackout_s:
            raise ValueError("blackout_every_s must be longer than blackout_s")
        return self

    def changed(self, **values: Any) -> "IpNetwork":
        """A checked copy with other values for some keys."""
        return validate(overridden(self.model_dump(), values), IpNetwork, "network")

    def to_toml(self) -> str:
        """A complete file, which needs no base."""
        values = self.model_dump(exclude_none=True).items()
        return "".join(f"{key} = {toml_value(value)}\n" for key, value in values)


def overridden(base: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """`base` with `values` on top. A rate of one kind replaces the base's rate of another."""
    if any(key in values for key in RATE_KEYS):
        base = {key: value for key, value in base.items() if key not in RATE_KEYS}
    return base | values
