"""`gotl keygen`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gotl.runtime.files import write_atomic
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.keys import SECRET_BYTES, Key, format_key


def keygen(file: Annotated[Path, typer.Argument(help="Where to write the key.")]) -> None:
    """Write a new key file that only you can read. A sensor and its receiver each need a copy."""
    if os.path.lexists(file):
        raise GotlError(f"{file} exists, and a daemon may depend on it; choose another name or remove it")
    secret = os.urandom(SECRET_BYTES)
    write_atomic(file, format_key(secret).encode(), 0o600)
    print(f"Wrote the key {Key(secret).id.hex()} to {file}")
