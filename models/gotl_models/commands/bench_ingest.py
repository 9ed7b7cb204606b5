"""`gotl bench ingest`."""

from typing import Annotated

import orjson
from typer import Option

from gotl_protocol.errors import GotlError


def ingest(
    sensors: Annotated[
        int, Option(min=1, max=10_000, help="Each has its own connection to the broker.")
    ] = 1000,
    rate_hz: Annotated[int, Option(min=1, max=500, help="Samples a second from each sensor.")] = 100,
    seconds: Annotated[int, Option(min=2, max=3600, help="How long they send.")] = 30,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Send a synthetic fleet's traces through a real Mosquitto to a real trainer, and report its CPU time.

    Each 20 sensors have a receiver, which reports arrivals and every control input.
    """
    from gotl_models.lab.ingest import measure_ingest

    def cpu(used_s: float) -> str:
        return f"{used_s:.1f} s of CPU ({used_s / result.seconds:.0%} of a core)"

    result = measure_ingest(sensors, rate_hz, seconds)
    if as_json:
        print(orjson.dumps(result).decode())
    else:
        print(
            f"{sensors:,} sensors at {rate_hz} Hz for {result.seconds:.0f} s: "
            f"{result.samples_stored:,} of {result.samples_sent:,} samples stored, "
            f"{result.rows_stored:,} rows with the receivers', {result.stored_mb:,.0f} MiB\n"
            f"trainer  {cpu(result.trainer_cpu_s)}, {result.trainer_peak_mb:.0f} MiB at its peak\n"
            f"broker   {cpu(result.broker_cpu_s)}\n"
            f"receipts {result.median_receipt_ms:.0f} ms after a batch at the median, "
            f"{result.slowest_receipt_ms:.0f} ms at most"
        )
    if result.samples_stored != result.samples_sent:
        raise GotlError("the trainer did not keep up; try fewer --sensors")
