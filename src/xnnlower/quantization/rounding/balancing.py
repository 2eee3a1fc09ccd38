"""Evens out the channels of a tensor that will get one scale, and has the layers that read it undo that.

Equalization takes the gains from the layer before, through a ReLU, on both sides of a depthwise convolution.
Smoothing takes them from a norm, as SmoothQuant does. torchao has that for modules, of which a program has none left.
"""

import collections
import dataclasses
from collections.abc import Collection, Sequence

import torch
from torch import fx

from xnnlower.backend.reading.calls import arguments_of, is_item, operator_of
from xnnlower.quantization.graph.parts import Kind, Part, channel_axis
from xnnlower.quantization.graph.stored import add_buffer, call_like, stored_vector
from xnnlower.quantization.graph.tidying import set_operands

_LARGEST_GAIN = 32
# A channel is raised to this share of the range, since other inputs will reach further, and a ReLU6 would cut them.
_HEADROOM = 0.5


@dataclasses.dataclass
class Link:
    """A tensor, and the layers that read it."""

    source: fx.Node
    readers: list[Part]
    writer: Part | None  # None for a norm.
    peaks: torch.Tensor | None = None  # Of each channel.

    def see(self, value: torch.Tensor) -> None:
        rows = value.movedim(channel_axis(self.readers[0]), 0)
        if rows.numel():
            peaks = rows.reshape(len(rows), -1).abs().amax(1)
            self.peaks = peaks if self.peaks is None else torch.maximum(self.peaks, peaks)


def links_of(module: fx.GraphModule, parts: Sequence[Part], refine: Collection[str]) -> dict[fx.Node, Link]:
    layers = {part.nodes[0]: part for part in parts if _can_rescale(part)}
    readers = collections.defaultdict(list)
    for node, layer in layers.items():
        readers[node.all_input_nodes[0]].append(layer)
    links = {}
    for source, group in readers.items():
        is_activation = _is_rectifier(source)
        origin = source.all_input_nodes[0] if is_activation else source
        writer = layers.get(origin)
        if "equalize" in refine and writer and len(source.users) == len(group):
            is_private = origin is source or len(origin.users) == 1
            # A dense layer's channels are much alike, and one that the samples hardly reach would be clipped.
            is_depthwise = any(layer.kind is Kind.DEPTHWISE for layer in (writer, *group))
            if is_private and is_depthwise and {channel_axis(layer) for layer in group} == {channel_axis(writer)}:
                links[source] = Link(source, group, writer)
        elif "smooth" in refine and _is_norm(module, source) and all(layer.kind is Kind.LINEAR for layer in group):
            links[source] = Link(source, group, None)
    return links


def balance(module: fx.GraphModule, links: Collection[Link]) -> None:
    """The model computes what it did, but for rounding."""
    for link in links:
        if link.peaks is None or not link.peaks.isfinite().all() or not link.peaks.any():
            continue
        gains = _gains(link, link.peaks)
        for layer in link.readers:
            weight = _by_group(layer)
            _store(module, layer, (weight / gains.reshape(len(weight), 1, -1, 1)).reshape(layer.weight.shape))
        if writer := link.writer:
            writer.biases = {node: bias * gains for node, bias in writer.biases.items()}
            _store(module, writer, writer.as_weight(writer.matrix * gains[:, None]))
        else:
            _scale_norm(module, link, gains)
    module.recompile()


def _can_rescale(part: Part) -> bool:
    return part.is_layer and part.kind is not Kind.TRANSPOSED and len(part.nodes) == 1 and not part.refusal("static")


def _is_rectifier(node: fx.Node) -> bool:
    is_bounded_relu = operator_of(node) == "hardtanh" and arguments_of(node)["min_val"] == 0
    return is_bounded_relu or operator_of(node) in ("relu", "relu6", "leaky_relu")


def _is_norm(module: fx.GraphModule, node: fx.Node) -> bool:
    """One that is spelled out ends in a product with a stored vector."""
    if operator_of(node) in ("dropout", "dropout_") or is_item(node):
        return _is_norm(module, node.all_input_nodes[0])
    is_scaling = operator_of(node) == "mul" and any(stored_vector(module, x) is not None for x in node.all_input_nodes)
    return is_scaling or operator_of(node) in ("layer_norm", "native_layer_norm", "rms_norm")


def _by_group(layer: Part) -> torch.Tensor:
    """The weight as [groups, outputs of a group, inputs of a group, taps]."""
    groups = arguments_of(layer.nodes[0]).get("groups", 1)
    return layer.weight.reshape(groups, len(layer.weight) // groups, layer.weight.shape[1], -1)


def _gains(link: Link, peaks: torch.Tensor) -> torch.Tensor:
    def relative(values: torch.Tensor) -> torch.Tensor:
        return (values / values.max().clamp(min=torch.finfo().tiny)).clamp(min=1 / _LARGEST_GAIN**2)

    if all(layer.kind is Kind.DEPTHWISE for layer in link.readers):
        gains = 1 / relative(peaks)  # Each channel's weights have a scale of their own, so they lose nothing.
    else:
        columns = torch.stack([_by_group(layer).abs().amax((1, 3)).flatten() for layer in link.readers]).amax(0)
        gains = (relative(columns) / relative(peaks)).sqrt()
    gains = (gains * peaks.max() / (gains * peaks).max()).clamp(1 / _LARGEST_GAIN, _LARGEST_GAIN)
    if link.writer:
        gains = torch.minimum(gains, _HEADROOM * peaks.max() / peaks).clamp(min=1)
    # Nothing is known of a channel that the samples never reached.
    return torch.where(peaks > 0, gains, gains.clamp(max=1))


def _store(module: fx.GraphModule, layer: Part, weight: torch.Tensor) -> None:
    layer.weight, node = weight, layer.nodes[0]
    with module.graph.inserting_before(node):
        bias = add_buffer(module, f"{node.name}_bias", layer.biases[node]) if layer.biases else None
        set_operands(node, node.all_input_nodes[0], add_buffer(module, f"{node.name}_weight", weight), bias)


def _scale_norm(module: fx.GraphModule, link: Link, gains: torch.Tensor) -> None:
    norm, nodes = link.source, [layer.nodes[0] for layer in link.readers]
    affine = norm.args[2:4] if operator_of(norm) == "layer_norm" and len(norm.users) == len(nodes) else ()
    values = [stored_vector(module, operand) if isinstance(operand, fx.Node) else None for operand in affine]
    if len(values) == 2 and values[0] is not None and values[1] is not None:
        with module.graph.inserting_before(norm):
            norm.update_arg(2, add_buffer(module, f"{norm.name}_weight", values[0] * gains))
            norm.update_arg(3, add_buffer(module, f"{norm.name}_bias", values[1] * gains))
        return
    # The residual stream reads the norm too, so the layers get a scaled copy.
    with module.graph.inserting_before(nodes[0]):
        scaled = call_like(norm, torch.ops.aten.mul.Tensor, norm, add_buffer(module, f"{norm.name}_gains", gains))
    for node in nodes:
        node.replace_input_with(norm, scaled)
