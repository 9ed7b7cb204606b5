"""A link through a pair of transparent serial modems, such as SiK radios, XBees or LoRa UART modules."""

from gotl.links.serial import SerialLink
from gotl.links.serial_url import ModemSettings
from gotl_protocol.radio import framing
from gotl_protocol.radio.modem import ModemHost


class ModemLink(SerialLink):
    """It has one peer, which is None."""

    overhead_bytes = framing.OVERHEAD_BYTES
    contended = reports_done = False
    half_duplex = True

    def __init__(self, settings: ModemSettings) -> None:
        self.max_frame_bytes = settings.max_frame
        host = ModemHost(settings.device, settings.max_frame)
        super().__init__(settings, host, settings.baud, bool(settings.rtscts))
