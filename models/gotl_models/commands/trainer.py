"""`gotl trainer`. An option that is not given is None, so that the config file applies."""

from pathlib import Path
from typing import Annotated

from typer import Option


def trainer(
    config: Annotated[
        Path | None, Option(help="TOML file with these options and more as keys; flags win.")
    ] = None,
    broker: Annotated[
        str | None, Option(metavar="URL", help="mqtts://HOST[:PORT] or mqtt://HOST[:PORT]")
    ] = None,
    state_dir: Annotated[Path | None, Option(help="For the signing key, traces and models.")] = None,
    socket: Annotated[
        Path | None, Option(help="For `gotl model`. Default: `socket` in the state folder.")
    ] = None,
    auto_promote: Annotated[
        bool | None, Option(help="Roll out a better model without an operator. Default: off.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="tcp://HOST:PORT", help="Train on this Dask cluster.")
    ] = None,
) -> None:
    """Collect the daemons' traces, retrain when a network changes, and roll out signed models.

    The first start writes trainer.pub to the state folder; each gateway needs a copy.
    """
    flags = {name: value for name, value in locals().items() if name != "config"}
    from importlib.util import find_spec

    from gotl.plants.spec import load_plant
    from gotl.policies import load_policy
    from gotl.service.config import load_config
    from gotl_models.fleet.config import TrainerConfig
    from gotl_models.fleet.service import run_trainer
    from gotl_protocol.errors import settings_errors

    with settings_errors():
        settings = load_config(TrainerConfig, config, flags)
        for spec in settings.policy:
            load_policy(spec)
        for spec in settings.plant:
            load_plant(spec)
    # Only the child that trains imports these, and that may be days away.
    for library in ("numba", "polars", *(["distributed"] if settings.cluster else [])):
        if find_spec(library) is None:
            raise ModuleNotFoundError(name=library)
    run_trainer(settings)
