"""The settings for reaching a broker, and the `[fleet]` table of a daemon's configuration."""

import re
import socket
from pathlib import Path
from typing import Annotated, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from gotl.runtime.tomlfile import Table
from gotl_protocol.fleet.topics import NAME


class BrokerAddress(NamedTuple):
    host: str
    port: int
    tls: bool


def parse_broker(url: str) -> BrokerAddress:
    parts = urlsplit(url)
    if parts.scheme not in ("mqtt", "mqtts") or not parts.hostname or parts.path.strip("/") or parts.query:
        raise ValueError("write the broker as mqtts://HOST[:PORT], or as mqtt://HOST[:PORT] without TLS")
    if parts.username is not None:
        raise ValueError("take the login out of the broker's URL, and use password_file")
    tls = parts.scheme == "mqtts"
    return BrokerAddress(parts.hostname, parts.port or (8883 if tls else 1883), tls)


def _broker(url: str) -> str:
    parse_broker(url)
    return url


def _name(text: str) -> str:
    if not re.fullmatch(NAME, text):
        raise ValueError(
            f"{text!r:.70} must be 1 to 64 letters, digits, '.', '_' or '-', from a letter or digit"
        )
    return text


Name = Annotated[str, AfterValidator(_name)]


class BrokerConfig(Table):
    broker: Annotated[str, AfterValidator(_broker)]
    password_file: Path | None = None
    ca_file: Path | None = None
    """The authority behind the broker's certificate; without it, the system's are trusted."""
    client_cert_file: Path | None = None
    client_key_file: Path | None = None
    """For a broker that knows its clients by certificate."""
    keepalive_s: int = Field(5, ge=1, le=600)

    @model_validator(mode="after")
    def _tls_is_on(self) -> Self:
        for name in ("ca_file", "client_cert_file"):
            if getattr(self, name) and not parse_broker(self.broker).tls:
                raise ValueError(f"{name} is set, but mqtt:// does not use TLS; write the broker as mqtts://")
        if bool(self.client_key_file) != bool(self.client_cert_file):
            raise ValueError("give both client_cert_file and client_key_file, or neither")
        return self


class FleetConfig(BrokerConfig):
    trainer_key_file: Path
    site: Name = "default"
    """The loops of a site share one radio channel, and so one fit and one model."""
    gateway: Name = Field(default_factory=socket.gethostname, validate_default=True)
    """This host's user name at the broker."""
    state_dir: Path | None = None
    take_models: bool = True
    spool_mb: float = Field(64, ge=0.5, le=4096)
    batch_s: float = Field(2.0, ge=0.05, le=5)
