"""Writing a file so that a crash, a full disk or Ctrl-C leaves the old one or the new one, never half."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gotl_protocol.errors import GotlError


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a scratch file to fill, which becomes `path` if the block ends normally.

    Enter it before long work: a path that cannot be written is then refused at once.
    """
    if path.exists() and not path.is_file():
        raise GotlError(f"cannot write {path}: it is not a regular file; choose another path")
    scratch = path.with_name(f".{os.urandom(4).hex()}.{path.name}")
    try:
        scratch.touch(mode, exist_ok=False)
    except OSError as error:
        raise GotlError(f"cannot write {path}: {error.strerror}; choose another path") from error
    try:
        yield scratch
        sync_path(scratch)
        scratch.replace(path)
        sync_path(path.parent)
    except OSError as error:
        # A write to an open file, as on a full disk, names no file; and the scratch name means nothing.
        if error.filename in (None, scratch, str(scratch)):
            error.filename, error.strerror = str(path), error.strerror or " ".join(map(str, error.args))
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as scratch:
        scratch.write_bytes(data)


def why_unreadable(path: Path, error: OSError, otherwise: str = "") -> str:
    """The end of a message about a file that is no secret: the cause, and the remedy if there is one."""
    closed = isinstance(error, PermissionError)
    remedy = f"run: chmod 644 {path}, and let this user enter its folders" if closed else otherwise
    return "; ".join(filter(None, (error.strerror or str(error), remedy)))


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
