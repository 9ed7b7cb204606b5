"""Reading key files."""

from pathlib import Path

from gotl.runtime.credentials import readable
from gotl.service.config import MAX_KEYS_PER_LOOP, ReceiverConfig
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.keys import SECRET_BYTES, Key, Keyring, parse_key

_MAX_BYTES = 4096


def load_key(path: Path) -> Key:
    try:
        with readable(path).open(encoding="utf-8-sig", errors="replace") as file:
            key = parse_key(file.read(_MAX_BYTES), str(path))
    except FileNotFoundError as error:
        raise GotlError(
            f"there is no key file {path}; copy the other end's, or run: gotl keygen FILE"
        ) from error
    except OSError as error:
        raise GotlError(f"cannot read the key file {path}: {error.strerror}") from error
    # A placeholder, or what blank storage reads as.
    if any(key.id == Key(blank * SECRET_BYTES).id for blank in (b"\x00", b"\xff")):
        raise GotlError(
            f"the key in {path} is blank, so anyone can guess it; make one with: gotl keygen FILE"
        )
    return key


def load_keyring(config: ReceiverConfig) -> Keyring:
    shared = [load_key(config.key_file)] if config.key_file else []
    tied: dict[int | str, list[Key]] = {}
    for entry in config.keys:
        key = load_key(entry.file)
        claims: list[int | str] = [*entry.loops, *filter(None, [entry.name])]
        for keys in [tied.setdefault(claim, []) for claim in claims] or [shared]:
            keys.append(key)
            if len(keys) > MAX_KEYS_PER_LOOP:
                raise GotlError(
                    f"{entry.file} is one too many: a loop or a name accepts at most {MAX_KEYS_PER_LOOP} keys; "
                    "give each [[keys]] entry its `name` or `loops`"
                )
    return Keyring(shared, tied)
