"""From a sensor's settings and the files that they name to what its endpoint takes."""

import dataclasses
import math
import zlib
from dataclasses import dataclass
from functools import cache

from gotl.policies import load_policy
from gotl.runtime.codecs import load_codec
from gotl.service.config import LoopConfig, SensorConfig
from gotl.service.keyfile import load_key
from gotl_protocol.codecs.floats import Codec
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.session.gateway import Profile
from gotl_protocol.session.samples import Aims, Settings
from gotl_protocol.wire.keys import Key
from gotl_protocol.wire.values import LoopId

_RADIO_ADDRESSES = 65533


@dataclass(frozen=True)
class SensorFiles:
    config: SensorConfig
    key: Key
    codec: Codec
    policies: dict[str, NamedPolicy]
    """By the text that names each."""
    profile: Profile
    numbers: list[int]
    max_frame_hz: float

    def settings_for(self, loop: LoopId, model: NamedPolicy | None = None) -> Settings:
        own = self.config.for_loop(loop)
        settings = Settings(
            self.policies[own.policy],
            self.policies[own.shadow] if own.shadow else None,
            Aims(own.goal, own.tolerance, own.priority, own.ignore, own.periodic),
            self.codec,
            own.guard,
            own.max_rate_hz or math.inf,
            own.limits,
            own.max_silence,
        )
        return dataclasses.replace(settings, policy=model) if model else settings


def radio_address(config: SensorConfig) -> int:
    numbers = config.loop_ids
    return numbers[0] if numbers else zlib.crc32(config.gateway_name.encode()) % _RADIO_ADDRESSES


def load_files(config: SensorConfig) -> SensorFiles:
    key, codec, numbers = load_key(config.key_file), load_codec(config.codec), config.loop_ids

    @cache
    def policy_of(text: str) -> NamedPolicy:
        # A codebook's x is a label and not a size, so the shipped network cannot judge it.
        policy = load_policy("all" if codec.shared and text.lower() == "default" else text)
        policy.make()
        return NamedPolicy(policy.name, policy.make)

    # A named loop may come at any time, and then has the top-level settings or those of a pattern.
    tables: list[LoopConfig] = [config, *map(config.for_loop, config.loops)]
    policies = {text: policy_of(text) for own in tables for text in (own.policy, own.shadow) if text}
    # What holds for the path must suit every loop that the settings know of.
    served = list(map(config.for_loop, dict.fromkeys([*numbers, *config.loops]))) if numbers else [config]
    profile = Profile(
        config.gateway_name,
        claims_name=bool(config.name or config.accept or not numbers),
        accept=config.accept,
        codec=codec.name,
        heartbeat_ms=min((own.heartbeat_ms for own in tables if own.heartbeat_ms), default=None),
        max_delay_ms=config.max_delay_ms,
        stale_after=config.stale_after,
        hold=all(own.hold for own in tables),
        guard=any(own.guard for own in served),
    )
    max_frame_hz = sum(own.max_rate_hz or math.inf for own in served)
    return SensorFiles(config, key, codec, policies, profile, numbers, max_frame_hz)
