"""Asking a running daemon for its status."""

import os
import socket
import struct
from typing import Any

import orjson

from gotl_protocol.errors import GotlError

STATUS_VERSION = 1


def fetch_status(path: str | os.PathLike[str], timeout_s: float = 3.0) -> dict[str, Any]:
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connect(connection, path, timeout_s)
            connection.sendall(b'{"subscribe":[],"status":true}\n')
            for line in lines:
                answer: dict[str, Any] = orjson.loads(line)
                if "error" in answer:
                    raise GotlError(f"the daemon at {path} says: {answer['error']}")
                if "loop" in answer:
                    continue  # a receiver's greeting
                if answer["version"] > STATUS_VERSION:
                    raise GotlError(f"the daemon at {path} is newer than this command; upgrade gotl")
                return answer
    except OSError as error:
        raise GotlError(explain_socket_error(path, error)) from error
    except (ValueError, KeyError, TypeError):
        pass
    raise GotlError(f"what listens at {path} did not answer like a gotl daemon; check --socket")


def connect(connection: socket.socket, path: str | os.PathLike[str], timeout_s: float) -> None:
    # The kernel's timeout, since with Python's a daemon whose backlog is full for a moment refuses at once.
    timeval = struct.pack("ll", *divmod(int(timeout_s * 1e6), 10**6))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    connection.connect(os.fspath(path))
    connection.settimeout(timeout_s)


def explain_socket_error(path: str | os.PathLike[str], error: OSError) -> str:
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return f"no daemon is listening at {path}; start `gotl sensor` or `gotl receiver` with that --socket"
    if isinstance(error, PermissionError):
        return f"this user may not use {path}; join the daemon's socket_group"
    if isinstance(error, TimeoutError | BlockingIOError):
        return f"the daemon at {path} does not answer; it may be stopped or overloaded"
    return f"cannot talk to the daemon at {path}: {error.strerror or error}"
