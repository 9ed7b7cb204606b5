"""The optional parts of a daemon. Each is imported only if the settings ask for it."""

from typing import TYPE_CHECKING

from gotl.service.base import Extension
from gotl.service.config import SensorConfig

if TYPE_CHECKING:
    from gotl.receiver.service import ReceiverService
    from gotl.sensor.service import SensorService


def extensions_for(service: "SensorService | ReceiverService") -> list[Extension]:
    config, extensions = service.config, list[Extension]()
    if config.metrics:
        from gotl.monitoring.metrics import Metrics

        extensions.append(Metrics(config.metrics, service.survey, config.detailed_loops))
    if config.record_dir:
        from gotl.fleet.recorder import Recorder

        extensions.append(Recorder(service, config.record_dir))
    on_budget = isinstance(config, SensorConfig) and config.budget is not None and not config.fleet_off_budget
    if config.fleet and not on_budget:
        from gotl.fleet.uplink import Uplink

        extensions.append(Uplink(service, config.fleet))
    return extensions
