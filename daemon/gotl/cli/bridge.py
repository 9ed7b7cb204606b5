"""`gotl bridge mqtt` and `gotl bridge ros2`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gotl_protocol.errors import SettingsError, settings_errors

if TYPE_CHECKING:
    from gotl.bridges.config import BridgeConfig
    from gotl.bridges.link import OuterBus

Config = Annotated[Path | None, Option(help="A TOML file of these settings. Options go before it.")]
Socket = Annotated[Path | None, Option(help="The app socket of a sensor or a receiver.")]
Events = Annotated[list[str] | None, Option(help="Send these too, each message once and in order.")]
To = Annotated[list[str] | None, Option(help="At a receiver: the gateway to send to. Default: the only one.")]
ByGateway = Annotated[
    bool, Option("--by-gateway", help="At a receiver: each topic starts with its gateway's name, both ways.")
]


def mqtt(
    config: Config = None,
    socket: Socket = None,
    broker: Annotated[str | None, Option(help="mqtt://HOST[:PORT], or mqtts:// for TLS.")] = None,
    topic: Annotated[list[str] | None, Option(help="A filter of topics to send, as plant/#.")] = None,
    event: Events = None,
    periodic: Annotated[
        list[str] | None, Option(help="Send these too, and let them go stale when they fall silent.")
    ] = None,
    to: To = None,
    by_gateway: ByGateway = False,
    user: Annotated[str | None, Option(help="Default, with a password: this host's name.")] = None,
    password_file: Annotated[Path | None, Option(readable=False)] = None,
    ca_file: Annotated[Path | None, Option(help="Default: the system's authorities.")] = None,
    client_cert_file: Path | None = None,
    client_key_file: Annotated[Path | None, Option(readable=False)] = None,
    client_id: Annotated[str | None, Option(help="Default: made from the host and the socket.")] = None,
) -> None:
    """Send a broker's topics over the link, and publish there what arrives."""
    flags = {"topics": topic, "events": event} | {
        name: value for name, value in locals().items() if name not in ("config", "topic", "event")
    }
    from gotl.bridges.mqtt import Mqtt, MqttConfig

    _run(Mqtt, MqttConfig, config, flags)


def ros2(
    config: Config = None,
    socket: Socket = None,
    topic: Annotated[list[str] | None, Option(help="A topic to send, as /odom or '/arm/*'.")] = None,
    event: Events = None,
    to: To = None,
    by_gateway: ByGateway = False,
) -> None:
    """Send ROS 2 topics over the link, and publish what arrives. Run it where ROS has been sourced."""
    from gotl.bridges.config import BridgeConfig

    try:
        from gotl.bridges.ros2 import Ros2
    except ImportError as error:
        raise SettingsError(
            f"cannot load ROS 2 ({error}); source its setup.bash, and install gotl as docs/guide/signals.md says"
        ) from error
    flags = {"socket": socket, "topics": topic, "events": event, "to": to, "by_gateway": by_gateway}
    _run(Ros2, BridgeConfig, config, flags)


def _run(
    make_bus: Callable[..., "OuterBus"], table: "type[BridgeConfig]", path: Path | None, flags: dict[str, Any]
) -> None:
    from gotl.bridges.config import load_bridge_config
    from gotl.bridges.link import DaemonLink
    from gotl.monitoring.logs import LogWriter

    logs = LogWriter()
    try:
        with settings_errors():
            config = load_bridge_config(table, path, flags)
            link = DaemonLink(config)
            bus = make_bus(config, link)
        link.run(bus)
    finally:
        logs.close()
