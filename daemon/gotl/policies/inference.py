"""Opens a model in ONNX Runtime, after checking that it is whole and fits its card."""

import math
from itertools import starmap
from pathlib import Path
from struct import Struct

import numpy as np
import onnxruntime

from gotl_protocol.errors import GotlError
from gotl_protocol.policies.card import CARD_KEY, MAX_MODEL_BYTES, ModelCard, parse_card, verify
from gotl_protocol.policies.qnetwork import OBSERVATIONS, Infer


def read_model(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_MODEL_BYTES + 1)
    except OSError as error:
        raise GotlError(f"cannot read the model {path}: {error.strerror}") from error


def open_model(model: bytes, source: str) -> tuple[ModelCard, Infer]:
    """Return the card and the forward pass, which is for one thread at a time. Errors name `source`."""
    try:
        return _open(model)
    except GotlError as error:
        raise GotlError(f"cannot use the model {source}: {error}") from error
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise GotlError(f"cannot use the model {source}: ONNX Runtime says {error}") from error


def _open(model: bytes) -> tuple[ModelCard, Infer]:
    if len(model) > MAX_MODEL_BYTES:
        raise GotlError(f"it is over the limit of {MAX_MODEL_BYTES // 2**20} MiB")
    verify(model)
    options = onnxruntime.SessionOptions()
    # Pool threads spin between calls, which costs most of a core at 100 Hz.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    card = parse_card(session.get_modelmeta().custom_metadata_map.get(CARD_KEY, ""))
    _, input_count, output_count = OBSERVATIONS[card.observation]
    pack_row = Struct(f"{input_count}d").pack

    def infer(rows: list[list[float]]) -> list[list[float]]:
        # A third of the time that numpy takes over a list of lists.
        observations = np.frombuffer(b"".join(starmap(pack_row, rows))).reshape(-1, input_count)
        q: list[list[float]] = session.run(["q"], {"observation": observations.astype(np.float32)})[
            0
        ].tolist()
        return q

    (probe,) = infer([[0.0] * input_count])
    if len(probe) != output_count or not math.isfinite(sum(probe)):
        raise GotlError(f"it does not give {output_count} finite outputs; train it again")
    return card, infer
