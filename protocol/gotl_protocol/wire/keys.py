"""The shared secret, its file format, and everything that is derived from it."""

import re

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from gotl_protocol.errors import GotlError

SECRET_BYTES = 32
ID_BYTES = 4
FILE_VERSION = 1
_FILE_LINE = re.compile(r"gotl-key-([0-9]{1,6})\s+(\S+)", re.IGNORECASE)


class Key:
    def __init__(self, secret: bytes) -> None:
        self.id = HKDF(SHA256(), ID_BYTES, b"", b"gotl 1 key id").derive(secret)
        """Public: it names the key in handshakes, status and logs."""
        self.psk = HKDF(SHA256(), SECRET_BYTES, b"", b"gotl 2 psk").derive(secret)


class Keyring:
    """The keys that a receiver accepts, and what each may speak for: numbered loops and gateway names.

    A loop or a name that has keys of its own accepts no others, and those keys speak for nothing else.
    """

    def __init__(self, shared: list[Key], tied: dict[int | str, list[Key]] | None = None) -> None:
        self._shared = {key.id for key in shared}
        self._tied = {claim: {key.id for key in keys} for claim, keys in (tied or {}).items()}
        self._by_id = {key.id: key for keys in (shared, *(tied or {}).values()) for key in keys}

    def find(self, key_id: bytes) -> Key | None:
        return self._by_id.get(key_id)

    def allows(self, key_id: bytes, claim: int | str) -> bool:
        return key_id in self._tied.get(claim, self._shared)


def format_key(secret: bytes) -> str:
    return f"gotl-key-{FILE_VERSION} {secret.hex()}\n"


def parse_key(text: str, source: str) -> Key:
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    match = _FILE_LINE.fullmatch(lines[0]) if len(lines) == 1 else None
    if match is None:
        raise GotlError(f"{source} is not a file with one gotl key; make one with: gotl keygen FILE")
    if int(match[1]) > FILE_VERSION:
        raise GotlError(f"{source} is in key format {match[1]}, newer than this gotl reads; upgrade gotl")
    if not re.fullmatch(f"[0-9a-fA-F]{{{2 * SECRET_BYTES}}}", match[2]):
        raise GotlError(f"the key in {source} is damaged; copy the file from the other end again")
    return Key(bytes.fromhex(match[2]))
