"""The trainer's settings. `docs/guide/training.md` is the reference."""

import os
from pathlib import Path

from pydantic import Field

from gotl.service.fleet_config import BrokerConfig, Name


class TrainerConfig(BrokerConfig):
    state_dir: Path
    socket: Path | None = None
    user: Name = "trainer"
    storage_mb: float = Field(2048, ge=4, le=2**30)

    network: str | None = None
    """What a new site is taken to be until its traces say otherwise. Without it, a first fit tries all."""
    policy: list[str] = Field(default_factory=list)
    """Files and classes that sensors are configured with, so that they can be simulated as rivals."""
    plant: list[str] = Field(default_factory=list)
    """Plant files, in place of what the traces' x and u would tell."""
    check_s: float = Field(60, ge=1, le=10**7)
    effort: float = Field(1.0, ge=0.001, le=100)
    cluster: str | None = None

    auto_promote: bool = False
    canaries: list[str] = Field(default_factory=list)
    canary_share: float = Field(0.1, gt=0, le=1)
    probation_samples: int = Field(3000, ge=250, le=10**9)

    @property
    def socket_path(self) -> Path:
        return self.socket or Path(os.environ.get("RUNTIME_DIRECTORY") or self.state_dir, "socket")
