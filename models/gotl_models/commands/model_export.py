"""`gotl model export`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from gotl.runtime.files import replacing
from gotl_protocol.admission.signal import MAX_COMPONENTS
from gotl_protocol.errors import GotlError, UsageError


def export(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="FILE.onnx, default, paper-lqg or paper-pid.")
    ] = "default",
    c: Annotated[bool, typer.Option("--c", help="Write C99. It is the only language so far.")] = True,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the files go.")] = Path("gotl-c"),
    components: Annotated[int, typer.Option(min=1, max=MAX_COMPONENTS, help="Values in one sample.")] = 1,
) -> None:
    """Write a model, with its state update and guard, as dependency-free C for a microcontroller."""
    from gotl_models.compress.models import load_network_model
    from gotl_models.export.footprint import footprint
    from gotl_models.export.source import c_files

    source = load_network_model(model)
    texts = c_files(source.data, source.card, components)
    # The example is there to be edited.
    if (out / "example.c").exists():
        del texts["example.c"]
    if not (out / "gotl_config.h").exists() and (taken := [name for name in texts if (out / name).exists()]):
        raise UsageError(f"{out / taken[0]} is not from an earlier export; choose another --out")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GotlError(f"cannot make the folder {out}: {error.strerror}; choose another --out") from error
    with ExitStack() as stack:  # no file is replaced until all are written
        for name, text in texts.items():
            stack.enter_context(replacing(out / name)).write_text(text)
    size = footprint(source.mlp, source.card, components)
    print(f"{out}: compile gotl.c and include gotl.h; example.c shows the calls")
    print(
        f"On a Cortex-M3, about {size.flash_bytes:,} bytes of flash and {size.ram_bytes:,} of RAM with stack"
    )
