"""Whether the daemon's own user can read its files. The doctor is mostly run by root, who can read any."""

import grp
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gotl.doctor.finding import FAIL, OK, WARNING, Finding
from gotl.policies import files_of
from gotl.service.config import ReceiverConfig, SensorConfig

# What the units under deploy/systemd set up.
UNIT_SETTINGS, UNIT_SOCKETS = Path("/etc/gotl"), Path("/run/gotl")
UNIT_GROUPS = ("dialout", "gotl", "gotl-keys")
HIDDEN_FOLDERS = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_SECRET_KEYS = ("key_file", "file", "password_file", "client_key_file")


def check_access(config: Path | None, settings: SensorConfig | ReceiverConfig) -> Iterator[Finding]:
    if config is None:
        return
    config = config.absolute()
    files = {config: False, **dict(_named_files(settings.model_dump()))}
    files = {path.absolute(): secret for path, secret in files.items() if path.is_file()}
    if config.is_relative_to(UNIT_SETTINGS) or settings.socket.is_relative_to(UNIT_SOCKETS):
        faults = dict.fromkeys(filter(None, _under_unit(config.with_name("secrets"), files)))
        yield from (Finding(FAIL, "access", text) for text in faults)
        if not faults:
            yield Finding(OK, "access", f"the unit's user can read all {len(files)} files")
    elif os.geteuid() == 0:
        for path, secret in files.items():
            if not secret and path.stat().st_uid == 0 and not _allows(path, stat.S_IROTH):
                text = f"a daemon that is not root cannot read {path}; run: chmod 644 {path}"
                yield Finding(WARNING, "access", text)


def _named_files(value: Any, key: str = "") -> Iterator[tuple[Path, bool]]:
    """Each file that the settings name, and whether it is a secret."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _named_files(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _named_files(each, key)
    elif isinstance(value, Path) or (value and key == "codec"):
        yield Path(value), key in _SECRET_KEYS
    elif value and key in ("policy", "shadow"):
        yield from ((path, False) for path in files_of(value))


def _under_unit(secrets: Path, files: dict[Path, bool]) -> Iterator[str | None]:
    if not secrets.is_dir():
        yield f"the unit does not start without {secrets}; run: install -dm755 {secrets}"
    for path, secret in files.items():
        if path.parent == secrets and not _allows(secrets, stat.S_IROTH | stat.S_IXOTH):
            yield f"the unit's user cannot look into {secrets}; run: chmod 755 {secrets}"
        # systemd hands over a copy of each plain file in that folder.
        elif not (secret and path.parent == secrets and not path.is_symlink()):
            yield _obstacle(path, secret, secrets)


def _obstacle(path: Path, secret: bool, secrets: Path) -> str | None:
    move = f"copy the file itself to {secrets if secret else secrets.parent}"
    for each in (path, path.resolve()):
        if hidden := next(filter(each.is_relative_to, HIDDEN_FOLDERS), None):
            return f"the unit hides {hidden}, and so {path}; {move}"
        for folder in reversed(each.parents):
            if not _allows(folder, stat.S_IXOTH):
                return f"the unit's user cannot enter {folder}; run: chmod 755 {folder}"
    if _allows(path, stat.S_IROTH):
        return None
    return f"the unit's user cannot read {path}; {move if secret else f'run: chmod 644 {path}'}"


def _allows(path: Path, others_bits: int) -> bool:
    """A dynamic user owns nothing, so the group's bits apply or else the others'."""
    found, gids = path.stat(), []
    for name in UNIT_GROUPS:
        with suppress(KeyError):
            gids.append(grp.getgrnam(name).gr_gid)
    bits = others_bits << 3 if found.st_gid in gids else others_bits
    return found.st_mode & bits == bits
