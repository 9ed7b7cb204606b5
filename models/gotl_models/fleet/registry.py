"""What the trainer keeps in its folder, apart from traces: its key, its models and each site's record."""

import hashlib
import os
import time
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from gotl.monitoring.events import Report
from gotl.policies import LoadedPolicy
from gotl.runtime.files import write_atomic
from gotl_models.fleet.config import TrainerConfig
from gotl_models.fleet.site import FORMAT, Site, SiteRecord, Version
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.messages import BadMessage, Versioned, format_trainer_key, parse_trainer_key

MAX_SITES = 1024


def trainer_key(folder: Path) -> Ed25519PrivateKey:
    """Made at the first call, with its public half beside it for the gateways."""
    secret, public = folder / "trainer.key", folder / "trainer.pub"
    if not secret.exists():
        if public.exists():
            raise GotlError(
                f"{secret} is missing; restore it, or remove {public} to start over with a new key"
            )
        write_atomic(secret, format_trainer_key("secret", os.urandom(32)).encode(), 0o600)
    text = secret.read_text("utf-8-sig", "replace")
    key = Ed25519PrivateKey.from_private_bytes(parse_trainer_key("secret", text, str(secret)))
    write_atomic(public, format_trainer_key("public", key.public_key().public_bytes_raw()).encode())
    public.chmod(0o644)  # whatever the umask: a copy takes this mode, and a gateway's user must read it
    return key


class Registry:
    def __init__(self, config: TrainerConfig, report: Report) -> None:
        self._config, self._report = config, report
        self._sites, self._models = config.state_dir / "sites", config.state_dir / "models"
        for folder in (self._sites, self._models):
            folder.mkdir(exist_ok=True)
        self.unsaved: dict[str, str] = {}
        """The sites whose record is newer than their file, and why."""
        files = sorted(self._sites.glob("[!.]*.json"))
        self.sites = {file.stem: Site(file.stem, _read_record(file), report) for file in files}

    def site(self, name: str) -> Site:
        """A site exists from the first word of one of its daemons."""
        if name not in self.sites:
            if len(self.sites) >= MAX_SITES:
                raise BadMessage("oversized", f"a trainer serves up to {MAX_SITES} sites")
            self.sites[name] = Site(name, SiteRecord(), self._report)
        return self.sites[name]

    def find(self, name: str | None) -> Site:
        if name is None and len(self.sites) == 1:
            return next(iter(self.sites.values()))
        if not self.sites:
            raise GotlError("no daemon has reached this trainer yet; check a sensor with: gotl doctor")
        if name is None or name not in self.sites:
            raise GotlError(f"choose a site with --site: {', '.join(sorted(self.sites)):.400}")
        return self.sites[name]

    def save(self, site: Site) -> None:
        """A full disk must not hold up a rollback, so a failure is only noted in `unsaved`."""
        try:
            write_atomic(self._sites / f"{site.name}.json", site.record.model_dump_json(indent=1).encode())
            self.unsaved.pop(site.name, None)
        except (GotlError, OSError) as error:
            if site.name not in self.unsaved:
                self._report("site_not_saved", site=site.name, error=str(error))
            self.unsaved[site.name] = f"a restart would forget the newest state of {site.name}: {error}"

    def model_path(self, sha256: str) -> Path:
        return self._models / f"{sha256}.onnx"

    def read_model(self, sha256: str) -> bytes:
        path = self.model_path(sha256)
        if not path.exists() or hashlib.sha256(model := path.read_bytes()).hexdigest() != sha256:
            raise GotlError(f"{path} is missing or damaged; promote the model's file again")
        return model

    def add(self, site: Site, policy: LoadedPolicy, gain: float | None = None, note: str = "") -> Version:
        assert policy.model is not None
        sha256 = hashlib.sha256(policy.model).hexdigest()
        write_atomic(self.model_path(sha256), policy.model)
        version = site.add(sha256, policy.name, gain, note, time.time())
        self.save(site)
        return version

    def promote(self, site: Site, number: int) -> None:
        config, now_s = self._config, time.time()
        canaries = site.choose_canaries(config.canaries, config.canary_share, now_s)
        self.save(site)
        if problem := self.unsaved.get(site.name):
            raise GotlError(f"no rollout starts, since {problem}")
        site.promote(number, canaries, config.probation_samples, now_s)
        self.save(site)


def _read_record(file: Path) -> SiteRecord:
    data = file.read_bytes()
    try:
        if (version := Versioned.model_validate_json(data).format) > FORMAT:
            raise GotlError(f"{file} has format {version}, and this gotl reads up to {FORMAT}; upgrade gotl")
        return SiteRecord.model_validate_json(data)
    except ValidationError as error:
        raise GotlError(f"{file} is damaged; restore it, or remove it to forget the site's models") from error
