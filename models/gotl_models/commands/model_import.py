"""`gotl model import`."""

from pathlib import Path
from typing import Annotated

import typer

from gotl.runtime.files import write_atomic
from gotl_protocol.errors import UsageError


def import_(
    weights: Annotated[
        Path, typer.Argument(metavar="FILE.pth", help="Weights from the authors' repository.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The model to write, for --policy.")],
) -> None:
    """Convert weights published by the GO RL TL authors. No code from the file is run."""
    from gotl_models.paper.weights import import_weights

    if out.exists() and out.samefile(weights):
        raise UsageError(f"--out {out} would replace the weights; choose another path")
    model = import_weights(weights)
    write_atomic(out, model)
    print(f"{out}: {len(model):,} bytes; use it with --policy {out}")
