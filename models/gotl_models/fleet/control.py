"""The way from `gotl model ...` to a running trainer: one JSON line each way on its UNIX socket."""

import socket
from pathlib import Path
from typing import Any

import orjson

from gotl_protocol.errors import GotlError

DEFAULT_SOCKET = Path("/run/gotl-trainer/socket")
_TIMEOUT_S = 60.0


def ask_trainer(path: Path, command: str, **arguments: Any) -> dict[str, Any]:
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(str(path))
            connection.sendall(orjson.dumps({"command": command, **arguments}) + b"\n")
            answer = orjson.loads(lines.readline())
    except (FileNotFoundError, ConnectionRefusedError) as error:
        raise GotlError(
            f"no trainer is listening at {path}; start `gotl trainer`, or give --socket"
        ) from error
    except PermissionError as error:
        raise GotlError(
            f"this user may not use {path}; run the command as the trainer's user or root"
        ) from error
    except (OSError, ValueError) as error:
        raise GotlError(f"the trainer at {path} did not answer ({error}); see its log") from error
    if not isinstance(answer, dict) or answer.get("role") != "trainer":
        raise GotlError(f"what listens at {path} is not a trainer; check --socket")
    if "error" in answer:
        raise GotlError(answer["error"])
    return answer
