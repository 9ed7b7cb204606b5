"""Secrets that only root may read, handed to a daemon by `LoadCredential=secrets:FOLDER`."""

import os
from pathlib import Path

from gotl_protocol.errors import GotlError


def readable(path: Path) -> Path:
    """`path`, or systemd's copy if it is in a folder named secrets and closed to this process.

    A config file then names each secret once, for the sandboxed daemon and for root's `gotl doctor` alike.
    """
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    if not folder or path.parent.name != "secrets" or os.access(path, os.R_OK):
        return path
    copy = Path(folder, f"secrets_{path.name}")
    try:
        changed_s = path.stat().st_ctime
    except PermissionError:
        raise GotlError(f"cannot look into {path.parent}; run: chmod 755 {path.parent}") from None
    except OSError:
        return path  # a secret that has been removed must not live on in its copy
    # systemd copies only at start, and a reload must not pass off the old secret as the new one.
    if not copy.exists() or changed_s > copy.stat().st_mtime:
        raise GotlError(
            f"{path} has changed since this daemon started, and only root may read it; "
            f"restart the daemon, or run: chgrp gotl-keys {path} && chmod 640 {path}"
        )
    return copy
