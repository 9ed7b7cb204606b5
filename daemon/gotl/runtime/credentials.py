"""Secrets that only root may read, handed to a daemon by `LoadCredential=secrets:FOLDER`."""

import os
from functools import cache
from pathlib import Path

from gotl_protocol.errors import GotlError


def readable(path: Path) -> Path:
    """`path`, or systemd's copy if it is in a folder named secrets and closed to this process.

    A config file then names each secret once, for the sandboxed daemon and for root's `gotl doctor` alike.
    """
    copies = os.environ.get("CREDENTIALS_DIRECTORY")
    if not copies or path.parent.name != "secrets":
        return path
    try:
        at_start, changed_ns = _changed_ns_at_start(path.parent), path.stat().st_ctime_ns
    except PermissionError:
        raise GotlError(f"cannot look into {path.parent}; run: chmod 755 {path.parent}") from None
    except OSError:
        return path  # a secret that has been removed must not live on in its copy
    if os.access(path, os.R_OK):
        return path
    if path.is_symlink():
        raise GotlError(
            f"{path} is a symbolic link, which systemd does not hand over; put the file itself there"
        )
    # systemd copies only at start, and a reload must not pass off the old secret as the new one.
    if changed_ns != at_start.get(path.name):
        raise GotlError(
            f"{path} has changed since this daemon started, and only root may read it; "
            f"restart the daemon, or run: chgrp gotl-keys {path} && chmod 640 {path}"
        )
    return Path(copies, f"secrets_{path.name}")


@cache
def _changed_ns_at_start(folder: Path) -> dict[str, int]:
    # Not the copies' own times: a gateway without a battery starts with a wrong clock.
    return {path.name: path.stat().st_ctime_ns for path in folder.iterdir() if path.exists()}
