"""The handshake Noise_NNpsk0_25519_AESGCM_SHA256, as in revision 34 of the Noise specification.

    -> psk, e
    <- e, ee

The shared key authenticates both ends, and the two ephemeral keys give forward secrecy.
"""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

PROTOCOL_NAME = b"Noise_NNpsk0_25519_AESGCM_SHA256"
KEY_BYTES = 32

# Each of the handshake's keys seals one payload.
_NONCE = bytes(12)


class _State:
    """What the specification calls the symmetric state."""

    def __init__(self, chain: bytes, digest: bytes) -> None:
        self.chain, self.digest, self._key = chain, digest, b""

    def mix_hash(self, data: bytes) -> None:
        self.digest = hashlib.sha256(self.digest + data).digest()

    def mix_key(self, material: bytes) -> None:
        self.chain, self._key = self.derive(material, 2)

    def mix_ephemeral(self, public: bytes) -> None:
        self.mix_hash(public)
        self.mix_key(public)

    def derive(self, material: bytes, count: int) -> list[bytes]:
        keys = HKDF(SHA256(), KEY_BYTES * count, self.chain, b"").derive(material)
        return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]

    def seal(self, payload: bytes) -> bytes:
        sealed = AESGCM(self._key).encrypt(_NONCE, payload, self.digest)
        self.mix_hash(sealed)
        return sealed

    def open(self, sealed: bytes) -> bytes:
        try:
            payload = AESGCM(self._key).decrypt(_NONCE, sealed, self.digest)
        except InvalidTag:
            raise ValueError("the message is not authentic") from None
        self.mix_hash(sealed)
        return payload


def _begin(psk: bytes, prologue: bytes, public: bytes) -> _State:
    state = _State(PROTOCOL_NAME, PROTOCOL_NAME)  # the name is exactly as long as a hash
    state.mix_hash(prologue)
    state.chain, mixed, _ = state.derive(psk, 3)
    state.mix_hash(mixed)
    state.mix_ephemeral(public)
    return state


class Initiator:
    def __init__(self, psk: bytes, prologue: bytes, secret: bytes, payload: bytes) -> None:
        """`secret` is `KEY_BYTES` of fresh randomness."""
        self._private = X25519PrivateKey.from_private_bytes(secret)
        public = self._private.public_key().public_bytes_raw()
        self._state = _begin(psk, prologue, public)
        self.message = public + self._state.seal(payload)

    def finish(self, answer: bytes) -> tuple[bytes, bytes, bytes]:
        """The answer's payload, our key and theirs. A `ValueError` leaves the handshake open for another."""
        state, theirs = _State(self._state.chain, self._state.digest), answer[:KEY_BYTES]
        state.mix_ephemeral(theirs)
        state.mix_key(self._private.exchange(X25519PublicKey.from_public_bytes(theirs)))
        payload = state.open(answer[KEY_BYTES:])
        sending, receiving = state.derive(b"", 2)
        return payload, sending, receiving


class Responder:
    def __init__(self, psk: bytes, prologue: bytes, message: bytes) -> None:
        """Raises `ValueError`."""
        self._theirs = X25519PublicKey.from_public_bytes(message[:KEY_BYTES])
        self._state = _begin(psk, prologue, message[:KEY_BYTES])
        self.payload = self._state.open(message[KEY_BYTES:])

    def answer(self, secret: bytes, payload: bytes) -> tuple[bytes, bytes, bytes]:
        """The message, our key and theirs. Call it once."""
        private, state = X25519PrivateKey.from_private_bytes(secret), self._state
        public = private.public_key().public_bytes_raw()
        state.mix_ephemeral(public)
        state.mix_key(private.exchange(self._theirs))
        message = public + state.seal(payload)
        receiving, sending = state.derive(b"", 2)
        return message, sending, receiving
