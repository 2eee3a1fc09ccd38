"""The parts of a model that each get a precision: layers, lookup tables, and the operators that join layers."""

import collections
import dataclasses
import enum
from typing import Any

import torch
from torch import fx

from xnnlower.backend.reading.bodies import all_nodes
from xnnlower.backend.reading.calls import arguments_of, module_of, operator_of
from xnnlower.quantization.graph.routed import routed_linear
from xnnlower.quantization.graph.stored import stored_value
from xnnlower.quantization.graph.tidying import is_convolution, is_transposed

AVERAGES = ("adaptive_avg_pool2d", "mean")
CLAMPS = ("relu", "relu6", "hardtanh")
# Each element of their result is one of their operand's, or a bound.
CARRIERS = (
    *CLAMPS,
    *("max_pool2d", "permute", "permute_copy", "transpose", "squeeze", "squeeze_copy", "view", "view_copy"),
    *("reshape", "slice", "slice_copy", "flatten", "dropout", "dropout_"),
)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PRODUCTS = ("matmul", "mm", "addmm", "bmm", "einsum")
_ROUTED = ("x", "weight", "bias")
_JOINS = ("add", "mul", "cat", *AVERAGES)


class Kind(enum.StrEnum):
    LINEAR = "linear"
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise convolution"
    TRANSPOSED = "transposed convolution"
    TABLE = "lookup table"
    JOIN = "operator"


PRECISIONS = {
    Kind.LINEAR: ("float32", "float16", "static", "dynamic", "int4", "int4-groups"),
    Kind.CONVOLUTION: ("float32", "float16", "static", "dynamic"),
    Kind.DEPTHWISE: ("float32", "float16", "static"),
    Kind.TRANSPOSED: ("float32", "static"),
    Kind.TABLE: ("float32", "int8", "int4"),
    Kind.JOIN: ("float32", "static"),
}


@dataclasses.dataclass(eq=False)
class Part:
    kind: Kind
    nodes: list[fx.Node]  # Several, if they share the weight.
    weight: torch.Tensor
    biases: dict[fx.Node, torch.Tensor]
    obstacle: str = ""  # Why it can only stay as it is.
    name: str = ""

    @property
    def is_layer(self) -> bool:
        return self.kind not in (Kind.TABLE, Kind.JOIN)

    @property
    def matrix(self) -> torch.Tensor:
        """The weight, with a row for each output channel."""
        return self.weight.movedim(self.output_axis, 0).flatten(1)

    @property
    def storage(self) -> tuple[object, ...]:
        """The same for parts whose weights are tied."""
        return self.weight.data_ptr(), self.weight.shape, self.weight.stride()

    @property
    def output_axis(self) -> int:
        return int(self.kind is Kind.TRANSPOSED)

    def as_weight(self, matrix: torch.Tensor) -> torch.Tensor:
        rows_first = torch.empty(self.weight.shape, device="meta").movedim(self.output_axis, 0)
        return matrix.reshape(rows_first.shape).movedim(0, self.output_axis).contiguous()

    def refusal(self, precision: str) -> str:
        """Why the part can't have this precision, or ""."""
        if precision == "float32" or self.obstacle:
            return self.obstacle * (precision != "float32")
        if precision not in PRECISIONS[self.kind]:
            return f"XNNPACK has no {precision} kernel for a {self.kind}"
        if (precision == "int4" and self.weight.shape[1] % 2) or not self.weight.isfinite().all():
            return "its width is odd" if self.weight.isfinite().all() else "its weights hold NaN or infinity"
        if precision == "float16" and self.weight.abs().max() > torch.finfo(torch.float16).max:
            return "its weights overflow float16"
        return ""

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """What the node reads in this part's precision."""
        if self.kind is Kind.TABLE:
            return [arguments_of(node)["indices"]]
        return node.all_input_nodes if self.kind is Kind.JOIN else node.all_input_nodes[:1]


def channel_axis(layer: Part) -> int:
    """That of its input and of its result, counted from the end."""
    return 1 - layer.weight.dim()


def result_of(node: fx.Node) -> fx.Node:
    """The node, or the clamp that XNNPACK fuses into it."""
    users = list(node.users)
    is_fused = len(users) == 1 and operator_of(users[0]) in CLAMPS and operator_of(node) not in ("cat", *AVERAGES)
    return users[0] if is_fused else node


def makes_a_choice(linear: Part) -> bool:
    """Whether its result is ranked before any other layer reads it, as a router's is, which magnifies any error."""
    pending, seen = list(linear.nodes[0].users), set[fx.Node]()
    while pending:
        if operator_of(node := pending.pop()) == "topk":
            return True
        # A sum of two computed tensors is where a layer's result joins the rest of the model.
        is_joined = operator_of(node) == "add" and all(x.op != "get_attr" for x in node.all_input_nodes)
        if node not in seen and not is_joined and operator_of(node) != "linear" and node.target is not routed_linear:
            pending += node.users
        seen.add(node)
    return False


def parts_of(module: fx.GraphModule) -> list[Part]:
    """In the order that they run in. A layer that can't be quantized is among them, with its obstacle."""
    varying = set(module.graph.find_nodes(op="placeholder"))
    parts: dict[object, Part] = {}
    for node in all_nodes(module):
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
        if operator_of(node) in _JOINS and node in varying and all(map(_is_float32, (node, *node.all_input_nodes))):
            parts[node] = Part(Kind.JOIN, [node], torch.empty(0), {})
        elif (part := _weighted(module, node)) and (node in varying or part.is_layer):
            key = node if part.obstacle else (part.kind, part.storage)
            if (first := parts.setdefault(key, part)) is not part:
                first.nodes.append(node)
                first.biases |= part.biases
    counts = collections.Counter(module_of(part.nodes[0]) for part in parts.values() if part.kind is not Kind.JOIN)
    taken = collections.Counter[str]()
    for part in parts.values():
        node, path = part.nodes[0], module_of(part.nodes[0])
        name = path if path and counts[path] == 1 and part.kind is not Kind.JOIN else f"{path}:{node.name}".lstrip(":")
        taken[name] += 1  # The nodes of two branches may have one name.
        part.name = name if taken[name] == 1 else f"{name}#{taken[name]}"
    return list(parts.values())


def _is_float32(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.dtype is torch.float32


def _weighted(module: fx.GraphModule, node: fx.Node) -> Part | None:
    operator = "linear" if node.target is routed_linear else operator_of(node)
    is_spatial = is_convolution(node) or operator in ("conv3d", "conv_transpose3d")
    kind = Kind.CONVOLUTION if is_spatial else Kind.TABLE if operator == "embedding" else Kind.LINEAR

    def fixed(obstacle: str) -> Part:
        return Part(kind, [node], torch.empty(0), {}, obstacle)

    if operator in _RECURRENT:
        return fixed("a recurrent layer has no quantized form")
    if operator in _PRODUCTS and node.graph is module.graph:
        has_weight = any(getattr(stored_value(module, x), "ndim", 0) > 1 for x in node.all_input_nodes)
        return fixed(f"its weight is read by {operator}, and not as a linear's") if has_weight else None
    if operator not in ("linear", "embedding") and not is_spatial:
        return None
    if node.graph is not module.graph:
        return fixed("it is inside a branch or a loop")
    arguments: Any = dict(zip(_ROUTED, node.args, strict=False)) if node.target is routed_linear else arguments_of(node)
    weight, bias = (arguments.get(name) and stored_value(module, arguments[name]) for name in ("weight", "bias"))
    if weight is None or (bias is None and arguments.get("bias")):
        return fixed("its weight or bias is computed as the model runs")
    if weight.dtype is not torch.float32:
        return fixed(f"its weights are {str(weight.dtype).removeprefix('torch.')}, not float32")
    if not 2 <= weight.dim() <= 4 or not weight.numel():
        return fixed(f"XNNPACK has no kernel for a weight of the shape {list(weight.shape)}")
    if kind is Kind.CONVOLUTION and is_transposed(node):
        kind = Kind.TRANSPOSED
    elif kind is Kind.CONVOLUTION and arguments["groups"] > 1 and weight.shape[1] == 1:
        kind = Kind.DEPTHWISE
    return Part(kind, [node], weight.detach(), {} if bias is None else {node: bias.detach()})
