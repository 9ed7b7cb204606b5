"""A sensor's models on disk, and its record of which is good. It survives a power cut at any moment."""

import contextlib
import hashlib
import threading
from pathlib import Path
from typing import Literal

from pydantic import Field

from gotl.policies import LoadedPolicy, load_model
from gotl.policies.inference import read_model
from gotl.runtime.files import write_atomic
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.messages import BadMessage, FleetMessage, Release, Versioned, parse

_COPIES = ("state", "state.copy")


class Refusal(FleetMessage):
    rollout: int
    stage: Literal["rolled_back", "overridden"]
    reason: str


class Record(Versioned):
    serial: int = 0
    """Of the newest order, so that an older one is known for a replay after a restart too."""
    good: Release | None = None
    previous: Release | None = None
    trying: int | None = None
    refusals: list[Refusal] = Field(default_factory=list)
    configured: list[str] = Field(default_factory=list)


class ModelStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writing = threading.Lock()  # the write at shutdown can meet one that is still under way

    def read_record(self) -> Record | None:
        """None if every copy is damaged."""
        copies = [path for name in _COPIES if (path := self._folder / name).exists()]
        for path in copies:
            try:
                digest, _, text = path.read_bytes().partition(b"\n")
                if digest.decode("latin-1") == _sha256(text):
                    return parse(Record, text)
            except BadMessage as error:
                if error.why == "newer":
                    raise GotlError(f"cannot use {path}: {error}") from error
            except OSError:
                continue
        return None if copies else Record()

    def write_record(self, record: Record, also_keep: Release | None) -> None:
        """Also removes the models that are no longer needed, and what a power cut left half written."""
        text = record.model_dump_json().encode()
        needed = filter(None, (record.good, record.previous, also_keep))
        kept = {self._path(release.sha256) for release in needed}
        with self._writing:
            for name in _COPIES:
                write_atomic(self._folder / name, _sha256(text).encode() + b"\n" + text)
            for path in {*self._folder.glob("*.onnx"), *self._folder.glob(".*")} - kept:
                with contextlib.suppress(OSError):
                    path.unlink()

    def add(self, release: Release, model: bytes) -> None:
        write_atomic(self._path(release.sha256), model)

    def read(self, release: Release) -> bytes | None:
        """None if it is missing or damaged."""
        with contextlib.suppress(GotlError):
            model = read_model(self._path(release.sha256))
            return model if _sha256(model) == release.sha256 else None
        return None

    def load(self, release: Release) -> LoadedPolicy:
        model = self.read(release)
        if model is None:
            raise GotlError(f"the stored model of version {release.version} is missing or damaged")
        return load_model(model, f"of version {release.version}")

    def _path(self, sha256: str) -> Path:
        return self._folder / f"{sha256}.onnx"


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
