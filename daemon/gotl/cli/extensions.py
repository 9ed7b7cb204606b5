"""The optional parts of a daemon. Each is imported only if the settings ask for it."""

from typing import TYPE_CHECKING

from gotl.service.base import Extension
from gotl.service.config import SensorConfig

if TYPE_CHECKING:
    from gotl.receiver.service import ReceiverService
    from gotl.sensor.service import SensorService


def extensions_for(service: "SensorService | ReceiverService") -> list[Extension]:
    extensions: list[Extension] = []
    if service.config.metrics:
        from gotl.monitoring.metrics import Metrics

        extensions.append(Metrics(service.config.metrics, service.survey, service.config.detailed_loops))
    if service.config.record_dir:
        from gotl.fleet.recorder import Recorder

        extensions.append(Recorder(service, service.config.record_dir))
    config = service.config
    on_budget = isinstance(config, SensorConfig) and config.budget is not None and not config.fleet_off_budget
    if service.config.fleet and not on_budget:
        from gotl.fleet.uplink import Uplink

        extensions.append(Uplink(service, service.config.fleet))
    return extensions
