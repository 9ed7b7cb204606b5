"""The trainer's public key, from its file."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from gotl.runtime.files import why_unreadable
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.messages import parse_trainer_key


def read_public_key(path: Path) -> Ed25519PublicKey:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(1024)
    except OSError as error:
        why = why_unreadable(path, error, "copy trainer.pub from the trainer")
        raise GotlError(f"cannot read trainer_key_file {path}: {why}") from error
    return Ed25519PublicKey.from_public_bytes(parse_trainer_key("public", text, str(path)))
