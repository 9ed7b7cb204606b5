"""A dense network as plain arrays, and its ONNX form."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from gotl_protocol.errors import GotlError
from gotl_protocol.policies.card import ModelCard, seal

NORM_EPSILON = 1e-5

# Old enough for every ONNX Runtime that a gateway may have.
_OPSET = 17
_IR_VERSION = 9
_TYPES: dict[int, str] = {onnx.TensorProto.FLOAT: "<f4", onnx.TensorProto.INT8: "i1"}

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Layer:
    weight: Floats  # (outputs, inputs)
    bias: Floats
    norm_scale: Floats | None = None  # of a layer norm after the ReLU
    norm_bias: Floats | None = None
    step: Floats | None = None  # if quantised: each row of weights is this times whole numbers of 8 bits


@dataclass(frozen=True)
class Mlp:
    """Every layer but the last is followed by a ReLU."""

    layers: tuple[Layer, ...]

    @property
    def widths(self) -> list[int]:
        """Of the input and of every layer."""
        return [self.layers[0].weight.shape[1], *(len(layer.bias) for layer in self.layers)]

    def __call__(self, observation: ArrayLike) -> Floats:
        """The outputs for one observation, or for a batch with one in each row."""
        values = np.asarray(observation, np.float32)
        for layer in self.layers[:-1]:
            values = np.maximum(values @ layer.weight.T + layer.bias, 0)
            if layer.norm_scale is not None and layer.norm_bias is not None:
                values = values - values.mean(-1, keepdims=True)
                values = values / np.sqrt((values * values).mean(-1, keepdims=True) + NORM_EPSILON)
                values = values * layer.norm_scale + layer.norm_bias
        return values @ self.layers[-1].weight.T + self.layers[-1].bias


def row_steps(weight: Floats, bits: int) -> Floats:
    """For each row, the step at which its largest weight just fits a signed integer of this size."""
    return np.asarray(np.maximum(abs(weight).max(axis=1), 1e-20) / (2 ** (bits - 1) - 1), np.float32)


def to_onnx(mlp: Mlp, card: ModelCard) -> bytes:
    """A sealed model file with the input "observation" and the output "q"."""
    return seal(to_graph(mlp, card.metadata()).SerializeToString())


def to_graph(mlp: Mlp, metadata: dict[str, str]) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []
    arrays: list[onnx.TensorProto] = []

    def add(operation: str, operands: tuple[Floats, ...] = (), **attributes: float) -> None:
        source, result = nodes[-1].output[0] if nodes else "observation", f"n{len(nodes)}"
        names = [f"{result}.{i}" for i in range(len(operands))]
        arrays.extend(map(numpy_helper.from_array, (np.asarray(a, np.float32) for a in operands), names))
        nodes.append(helper.make_node(operation, [source, *names], [result]))
        nodes[-1].attribute.extend(map(helper.make_attribute, attributes, attributes.values()))

    for number, layer in enumerate(mlp.layers, 1):
        add("Gemm", (layer.weight, layer.bias), transB=1)
        if layer.step is not None:
            name = nodes[-1].input[1]
            wholes, parts = np.rint(layer.weight / layer.step[:, None]), [f"{name}q", f"{name}s"]
            arrays[-2:-1] = map(numpy_helper.from_array, (wholes.astype(np.int8), layer.step), parts)
            nodes.insert(-1, helper.make_node("DequantizeLinear", parts, [name], axis=0))
        if number < len(mlp.layers):
            add("Relu")
            if layer.norm_scale is not None and layer.norm_bias is not None:
                add("LayerNormalization", (layer.norm_scale, layer.norm_bias), epsilon=NORM_EPSILON)
    nodes[-1].output[0] = "q"
    ends = {"observation": mlp.layers[0].weight.shape[1], "q": mlp.layers[-1].weight.shape[0]}
    source, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])
        for name, width in ends.items()
    )
    model = helper.make_model(
        helper.make_graph(nodes, "gotl", [source], [result], arrays),
        producer_name="gotl",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    helper.set_model_props(model, metadata)
    return model


def from_onnx(data: bytes) -> Mlp:
    """The weights of a file that `to_onnx` wrote. Any other graph is refused."""
    try:
        graph = onnx.load_from_string(data).graph
        arrays = {
            tensor.name: np.frombuffer(tensor.raw_data, _TYPES[tensor.data_type]).reshape(tensor.dims).copy()
            for tensor in graph.initializer
        }
        layers: list[Layer] = []
        steps: dict[str, Floats] = {}
        for node in graph.node:
            operands = [arrays[name] for name in node.input[1:]]
            if node.op_type == "DequantizeLinear":
                steps[node.output[0]] = operands[0]
                arrays[node.output[0]] = arrays[node.input[0]] * operands[0][:, None]
            elif node.op_type == "Gemm":
                layers.append(Layer(operands[0], operands[1], step=steps.get(node.input[1])))
            elif node.op_type == "LayerNormalization":
                layers[-1] = replace(layers[-1], norm_scale=operands[0], norm_bias=operands[1])
        mlp = Mlp(tuple(layers))
        # Writing it back proves that no operation or attribute was overlooked.
        if to_graph(mlp, {}).graph.node != graph.node:
            raise ValueError("other operations")
    except Exception as error:  # protobuf's errors have no narrower base class
        raise GotlError("the model is not a dense float network as `gotl train` writes it") from error
    return mlp
