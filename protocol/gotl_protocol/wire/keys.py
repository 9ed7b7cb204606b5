"""The shared secret, its file format, and everything that is derived from it."""

import hmac
import re

from cryptography.hazmat.primitives.ciphers.aead import AESCCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from gotl_protocol.errors import GotlError

SECRET_BYTES = 32
TAG_BYTES = 8
FILE_VERSION = 1
_FILE_LINE = re.compile(r"gotl-key-([0-9]{1,6})\s+(\S+)", re.IGNORECASE)


class Key:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.id = self._derive(b"key id", b"", 4)
        """Public: it names the key in handshakes, status and logs."""
        self._nudge_key = self._derive(b"nudge", b"", 32)

    def cipher(self, purpose: bytes, randoms: bytes) -> AESCCM:
        return AESCCM(self._derive(purpose, randoms, 16), TAG_BYTES)

    def nudge_tag(self, frame: bytes) -> bytes:
        # A MAC and not the cipher: the receiver that sends a nudge has no state from which to take a nonce.
        return hmac.digest(self._nudge_key, frame, "sha256")[:TAG_BYTES]

    def _derive(self, purpose: bytes, salt: bytes, length: int) -> bytes:
        return HKDF(SHA256(), length, salt, b"gotl 1 " + purpose).derive(self._secret)


class Keyring:
    """The keys that a receiver accepts. A loop that has keys of its own accepts no others."""

    def __init__(self, shared: list[Key], by_loop: dict[int, list[Key]] | None = None) -> None:
        self._shared = shared
        self._by_loop = by_loop or {}

    def for_loop(self, loop: int) -> list[Key]:
        return self._by_loop.get(loop, self._shared)

    def find(self, loop: int, key_id: bytes) -> Key | None:
        return next((key for key in self.for_loop(loop) if key.id == key_id), None)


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
