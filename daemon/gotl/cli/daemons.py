"""`gotl sensor` and `gotl receiver`. An option that is not given is None, so that the config file applies."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gotl_protocol.errors import settings_errors

if TYPE_CHECKING:
    from gotl.receiver.service import ReceiverService
    from gotl.sensor.service import SensorService

ConfigFile = Annotated[Path | None, Option(help="TOML file with any of these options as keys; flags win.")]
Loops = Annotated[
    list[str] | None,
    Option(metavar="ID", help="A numbered loop, 0 to 65535; repeatable. Named loops need no flag."),
]
Socket = Annotated[Path | None, Option(help="The UNIX socket that apps connect to.")]
Link = Annotated[
    str | None,
    Option(
        metavar="URL", help="udp://HOST:PORT, serial:///dev/... or serial:///dev/...?radio=modem&baud=57600"
    ),
]
KeyFile = Annotated[
    Path | None, Option(readable=False, help="The key that both ends share, from `gotl keygen`.")
]
Codec = Annotated[str | None, Option(help="float64 (default), float32, log8 to log16, or a codebook file.")]
SocketGroup = Annotated[str | None, Option(help="Let this group use the socket. Default: this user only.")]
MaxApps = Annotated[int | None, Option(help="Most connections on the socket. Default: 256.")]
Metrics = Annotated[
    str | None, Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics; on loopback if no HOST.")
]
IncidentDir = Annotated[Path | None, Option(help="Save the samples around outages and guard trips here.")]
RecordDir = Annotated[Path | None, Option(help="Record traces for `gotl train` to this folder.")]
LogLevel = Annotated[str | None, Option(help="info (default), warning or error.")]
Detailed = Annotated[
    int | None, Option(help="Named loops that get summaries and metrics of their own. Default: 32.")
]
Summary = Annotated[float | None, Option(help="Seconds between summaries in the log. Default: 60.")]


def sensor(
    loop: Loops = None,
    socket: Socket = None,
    link: Link = None,
    key_file: KeyFile = None,
    config: ConfigFile = None,
    name: Annotated[str | None, Option(help="The gateway's name. Default: the host's.")] = None,
    accept: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Take commands for these loops; repeatable. Default: none."),
    ] = None,
    budget: Annotated[
        str | None, Option(help="A bound on the link's bytes, both ways: 64kbit/s or 500MB/month.")
    ] = None,
    budget_file: Annotated[
        Path | None, Option(help="Where a monthly budget's spending is kept. Default: the state folder.")
    ] = None,
    tolerance: Annotated[
        str | None,
        Option(metavar="T,...", help="How far a copy may be off; or one for each component. Default: exact."),
    ] = None,
    priority: Annotated[
        float | None, Option(help="Weight of a loop's error on a full link. Default: 1.")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field that never causes a send; repeatable.")
    ] = None,
    policy: Annotated[
        str | None, Option(help="NAME, FILE.onnx or module:Class. Default: the shipped model, `default`.")
    ] = None,
    shadow: Annotated[
        str | None, Option(help="A second policy that decides and records, but never acts.")
    ] = None,
    goal: Annotated[
        str | None, Option(help="control (default for x), monitor (default for value) or event.")
    ] = None,
    guard: Annotated[bool | None, Option(help="The safety guard around the policy. Default: on.")] = None,
    hold: Annotated[
        bool | None, Option(help="Keep only the newest sample while the radio is busy. Default: on.")
    ] = None,
    max_rate_hz: Annotated[
        float | None, Option(help="A cap on each loop's samples, repeats included.")
    ] = None,
    limits: Annotated[
        str | None,
        Option(metavar="LOW:HIGH,...", help="Admit every sample outside these; a pair a component."),
    ] = None,
    max_silence: Annotated[
        int | None, Option(help="Admit at least one sample in this many. Default: 20 for control.")
    ] = None,
    heartbeat_ms: Annotated[
        float | None,
        Option(help="Longest time without a frame. Default: the fastest loop's period, 200 to 25000."),
    ] = None,
    max_delay_ms: Annotated[
        float | None, Option(help="Never deliver an older command. Default: 1000; more on a slow modem.")
    ] = None,
    codec: Codec = None,
    socket_group: SocketGroup = None,
    max_apps: MaxApps = None,
    metrics: Metrics = None,
    incident_dir: IncidentDir = None,
    record_dir: RecordDir = None,
    log_level: LogLevel = None,
    summary_s: Summary = None,
    detailed_loops: Detailed = None,
) -> None:
    """Take samples from apps on a UNIX socket, and send those that are worth the channel.

    SIGHUP reloads the config file, the key and the policy.
    """
    _run("sensor", locals())


def receiver(
    socket: Socket = None,
    link: Link = None,
    key_file: KeyFile = None,
    config: ConfigFile = None,
    stale_after: Annotated[
        float | None, Option(help="Missed heartbeats before a loop is `stale`. Default: 5.")
    ] = None,
    max_delay_ms: Annotated[
        float | None,
        Option(help="Drop a frame this much later than usual. Default: 1000; more on a slow modem."),
    ] = None,
    codec: Codec = None,
    socket_group: SocketGroup = None,
    max_apps: MaxApps = None,
    metrics: Metrics = None,
    incident_dir: IncidentDir = None,
    record_dir: RecordDir = None,
    log_level: LogLevel = None,
    summary_s: Summary = None,
    detailed_loops: Detailed = None,
) -> None:
    """Take frames from sensors, and hand their samples to controllers on a UNIX socket.

    SIGHUP reloads the config file and the keys.
    """
    _run("receiver", locals())


def _run(role: str, flags: dict[str, Any]) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a reload during start-up must not end the process
    from gotl.service.config import ReceiverConfig, SensorConfig, load_config

    path = flags.pop("config")
    if role == "sensor":
        from gotl.sensor.service import SensorService

        _serve(lambda: SensorService(lambda: load_config(SensorConfig, path, flags)))
    else:
        from gotl.receiver.service import ReceiverService

        _serve(lambda: ReceiverService(lambda: load_config(ReceiverConfig, path, flags)))


def _serve(build: Callable[[], "SensorService | ReceiverService"]) -> None:
    from gotl.cli.extensions import extensions_for

    with settings_errors():
        service = build()
        service.extensions += extensions_for(service)
    service.run()
