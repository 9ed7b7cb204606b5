"""What a network file holds, and the networks that ship with gotl."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from gotl.runtime.tomlfile import Table, fold_key, read_toml, toml_value, validate
from gotl_models.network import ip_spec
from gotl_models.network.capacity import capacity_of
from gotl_models.network.ip_spec import IpNetwork
from gotl_protocol.errors import GotlError

FORMAT = 1
MAX_QUEUE_FRAMES = 16

_SHIPPED = Path(__file__).with_name("shipped")

Ms = Annotated[float, Field(ge=0, le=500)]
AirMs = Annotated[float, Field(ge=0.01, le=500)]
Share = Annotated[float, Field(ge=0, le=1)]


class Network(Table):
    """One shared radio channel. Data goes from a sensor to the receiver, and ACKs come back."""

    format: int = FORMAT
    description: str = ""

    receivers: Literal["per-loop", "shared"] = "per-loop"
    tick_jitter_ms: Ms = 0.1

    # From a host to its radio, and from the far radio to its host.
    data_in_ms: Ms
    ack_in_ms: Ms
    in_jitter_ms: Ms = 0.0
    data_out_ms: Ms
    ack_out_ms: Ms
    baud: int = Field(0, ge=0, le=10_000_000)  # of each radio's serial line, on top of the above; 0 for none

    # A radio's queue, which includes the frame in service, and its pause between frames.
    queue_frames: int = Field(ge=1, le=MAX_QUEUE_FRAMES)
    rest_after: Literal["queued", "every"] = "every"
    rest_ms: Ms
    rest_jitter_ms: Ms = 0.0
    rest_share: Share = 1.0
    rest_credit_ms: Ms = 0.0
    backlog_loss: Share = 0.0

    # Carrier sense. The window of the random wait grows with each attempt that finds the channel busy.
    attempts: int = Field(ge=1, le=32)
    first_wait_ms: Ms = 0.0
    first_window_ms: Ms = 0.0
    backoff_ms: Ms
    window_ms: Ms
    window_growth: float = Field(1.0, ge=1, le=4)
    max_window_ms: Ms = 500.0
    slot_ms: Ms = 0.0
    blind_ms: Ms
    capture: Share

    # With any, each frame asks for IEEE 802.15.4's own ACK.
    retries: int = Field(0, ge=0, le=7)

    # A frame holds the channel for its direction's time plus `byte_ms` for each byte.
    data_air_ms: AirMs
    ack_air_ms: AirMs
    byte_ms: float = Field(0.032, ge=0, le=10)

    # Impairments on top, in both directions.
    loss: Share = 0.0
    burst_share: float = Field(0.0, ge=0, lt=1)
    burst_ms: float = Field(100.0, gt=0, le=3_600_000)
    burst_loss: Share = 1.0
    delay_ms: Ms = 0.0
    jitter_ms: Ms = 0.0

    @field_validator("receivers", "rest_after", mode="before")
    @classmethod
    def _any_case(cls, word: object) -> object:
        return word.lower() if isinstance(word, str) else word

    @field_validator("format")
    @classmethod
    def _known_format(cls, version: int) -> int:
        if version != FORMAT:
            raise ValueError(f'a radio has format {FORMAT}; an IP link also needs kind = "ip"')
        return version

    def changed(self, **values: Any) -> "Network":
        """A checked copy with other values for some keys."""
        return validate(self.model_dump() | values, Network, "network")

    def to_toml(self) -> str:
        """A complete file, which needs no base."""
        values = self.model_dump().items()
        return "".join(f"{key} = {toml_value(value)}\n" for key, value in values)


AnyNetwork = Network | IpNetwork


def shipped_networks() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def shipped_radios() -> list[str]:
    return [name for name in shipped_networks() if isinstance(load_network(name), Network)]


def load_network(name_or_path: str) -> AnyNetwork:
    """A shipped network by name, or a file, which may start from another with `base = NAME or FILE`."""
    values = _values(name_or_path, Path(), ())
    if values.pop("kind", "radio") == "radio":
        return validate(values, Network, name_or_path)
    network = validate(values, IpNetwork, name_or_path)
    capacity_of(network)  # so that a bad trace is refused with its file
    return network


def load_radio(name_or_path: str) -> Network:
    """As `load_network`, for work that makes sense only on a radio."""
    network = load_network(name_or_path)
    if not isinstance(network, Network):
        names = ", ".join(shipped_radios())
        raise GotlError(
            f"{name_or_path} is an IP link, and this needs a radio; give a file or one of {names}"
        )
    return network


def _values(name: str, folder: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    path = _SHIPPED / f"{name.lower()}.toml" if name.lower() in shipped_networks() else folder / name
    if not path.exists():
        where = f"{seen[-1]}: base: " if seen else ""
        names = ", ".join(shipped_networks())
        raise GotlError(f"{where}no network {name!r}; give a TOML file or one of {names}")
    if path.resolve() in seen:
        raise GotlError(f"{path} is its own base; start from a shipped network")
    given = read_toml(path)
    values = {fold_key(key): value for key, value in given.items()}
    if len(values) < len(given):
        raise GotlError(f"{path} gives a key twice in different spellings; keep one")
    # Checked first, because a newer file would otherwise be blamed for its unknown keys.
    if str(values.get("format", FORMAT)) not in (str(FORMAT), str(ip_spec.FORMAT)):
        raise GotlError(
            f"{path}: this gotl reads network formats {FORMAT} and {ip_spec.FORMAT},"
            f" not {values['format']!r}; upgrade gotl"
        )
    if "kind" in values:
        values["kind"] = str(values["kind"]).lower()
        if values["kind"] not in ("radio", "ip"):
            raise GotlError(f'{path}: kind must be "radio" or "ip", not {values["kind"]!r:.60}')
    if isinstance(values.get("trace"), str):
        values["trace"] = str((path.parent / values["trace"]).absolute())
    base = values.pop("base", None)
    if base is None and values.get("kind") == "ip":
        return values
    if base is None:
        if any(key in values for key in ip_spec.RATE_KEYS):
            raise GotlError(f'{path} gives the rate of an IP link; add kind = "ip"')
        missing = [
            key for key, field in Network.model_fields.items() if field.is_required() and key not in values
        ]
        if missing:
            raise GotlError(f'{path} lacks {missing[0]}; give every required key, or add base = "ieee802154"')
        return values
    if not isinstance(base, str):
        raise GotlError(f"{path}: base must be a network's name or file, in quotes")
    inherited = _values(base, path.parent, (*seen, path.resolve()))
    kind = inherited.get("kind", "radio")
    if values.get("kind", kind) != kind:
        raise GotlError(f"{path}: its kind is {values['kind']}, but that of its base {base} is {kind}")
    return ip_spec.overridden(inherited, {"description": ""} | values)
