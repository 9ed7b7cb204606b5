"""`gotl reload`."""

import time
from pathlib import Path
from socket import AF_UNIX
from socket import socket as Socket
from typing import Annotated, Any

import orjson
import typer

from gotl.client.status import connect, explain_socket_error
from gotl_protocol.errors import GotlError

_PATIENCE_S = 60.0  # under the 90 s that systemd allows, so that the reason reaches the journal


def reload(socket: Annotated[Path, typer.Option(help="The daemon's app socket.")]) -> None:
    """Have a daemon read its settings, keys and models again, and wait for it. Exits with 1 if that fails."""
    answer = _ask(socket)
    if "error" in answer:
        raise GotlError(f"the reload failed, so the settings before it apply: {answer['error']}")
    fixed = ", ".join(answer["restart_needed"])
    print(f"Reloaded, but the change to {fixed} needs a restart." if fixed else "Reloaded.")


def _ask(path: Path) -> dict[str, Any]:
    deadline_s = time.monotonic() + _PATIENCE_S
    try:
        with Socket(AF_UNIX) as connection, connection.makefile("rb") as lines:
            connect(connection, path, _PATIENCE_S)
            connection.sendall(b'{"subscribe":[],"reload":true}\n')
            for line in lines:
                answer: dict[str, Any] = orjson.loads(line)
                if "error" in answer or "reloaded" in answer:
                    return answer
                # A receiver streams its samples meanwhile, so the socket's own timeout may never come.
                if time.monotonic() > deadline_s:
                    raise TimeoutError
    except OSError as error:
        raise GotlError(explain_socket_error(path, error)) from error
    except (ValueError, TypeError):
        raise GotlError(f"what listens at {path} did not answer like a gotl daemon; check --socket") from None
    raise GotlError(f"the daemon at {path} stopped before it had reloaded; see its log")
