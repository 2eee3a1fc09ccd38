"""What the calibration samples say about each part: its sizes, its ranges, and the moments of what it reads."""

import collections
from collections.abc import Collection, Sequence

import torch
from torch import fx
from torch.nn import functional

from xnnlower.backend.reading.calls import arguments_of
from xnnlower.quantization.graph.parts import Kind, Part, result_of
from xnnlower.quantization.measuring.grids import Histogram
from xnnlower.quantization.measuring.moments import Moments

# Attention masks hold -10000, -1e9 or -inf. On an 8-bit scale that reaches so far, every other value is zero.
_MASK_VALUE = -1e4
_MOST_ROWS = 512  # Of one sample.
_WIDEST_MOMENTS = 8192


class Survey:
    def __init__(self, parts: Sequence[Part], refine: Collection[str], ranged: Collection[Part]) -> None:
        """`ranged` are the parts that may become static."""
        self.elements: dict[fx.Node, float] = collections.defaultdict(float)  # Over all samples.
        self.histograms: dict[fx.Node, list[Histogram]] = collections.defaultdict(list)
        self.moments: dict[Part, Moments] = {}
        self._masks: set[fx.Node] = set()
        self._unbounded: set[fx.Node] = set()
        self._watched = {x for part in parts if part.kind is not Kind.TABLE for x in _tensors(part)}
        self._ranged = {x for part in ranged for x in _tensors(part)} if "ranges" in refine else set()
        self._readers: dict[fx.Node, dict[Moments, Part]] = collections.defaultdict(dict)
        self._random = torch.Generator().manual_seed(0)
        shared: dict[object, Moments] = {}
        for part in parts if {"rounding", "bias"} & set(refine) else ():
            if part.is_layer and part.kind is not Kind.TRANSPOSED and not part.obstacle:
                sources = tuple(node.all_input_nodes[0] for node in part.nodes)
                groups = arguments_of(part.nodes[0]).get("groups", 1)
                if (key := sources if part.kind is Kind.LINEAR else part) not in shared:
                    width = groups * part.weight[0].numel()
                    shared[key] = Moments(width, "rounding" in refine and groups == 1 and width <= _WIDEST_MOMENTS)
                self.moments[part] = shared[key]
                for source in sources:
                    self._readers[source][shared[key]] = part

    def see(self, node: fx.Node, value: torch.Tensor) -> None:
        self.elements[node] += value.numel()
        if node not in self._watched or not value.numel():
            return
        if value.dtype is not torch.float32 or not (ends := torch.stack(torch.aminmax(value))).isfinite().all():
            self._unbounded.add(node)
            return
        if ends[0] <= _MASK_VALUE:
            self._masks.add(node)
        if node in self._ranged:
            self.histograms[node].append(Histogram.of(value))
        for moments, layer in self._readers.get(node, {}).items():
            moments.add(self._rows(layer, value))

    def obstacle(self, part: Part) -> str:
        tensors = _tensors(part)
        if part.kind is not Kind.TABLE and not self._unbounded.isdisjoint(tensors):
            return "it meets NaN or infinity on the samples" if part.is_layer else "it meets integers or infinity"
        # No layer reads a mask, so large values there are data, such as raw audio.
        return "it meets a mask" if part.kind is Kind.JOIN and not self._masks.isdisjoint(tensors) else ""

    def _rows(self, layer: Part, x: torch.Tensor) -> torch.Tensor:
        """Some of the vectors that the layer's weight is multiplied with."""
        if layer.kind is Kind.LINEAR:
            windows, axes = x.reshape(-1, x.shape[-1]), 1
        else:
            arguments, kernel = arguments_of(layer.nodes[0]), layer.weight.shape[2:]
            strides, dilations = ((arguments[name] * len(kernel))[: len(kernel)] for name in ("stride", "dilation"))
            spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
            padding = arguments["padding"]
            padding = [span // 2 * (padding == "same") for span in spans] if isinstance(padding, str) else padding
            amounts = [amount for amount in reversed((padding * len(kernel))[: len(kernel)]) for _ in range(2)]
            windows = functional.pad(x.reshape(-1, *x.shape[-len(kernel) - 1 :]), amounts)
            for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True), 2):
                windows = windows.unfold(axis, span, stride)[..., ::dilation]
            axes = len(kernel) + 1
            windows = windows.movedim(1, axes)
        places = windows.shape[:axes]
        chosen = torch.randperm(places.numel(), generator=self._random)[:_MOST_ROWS]
        return windows[torch.unravel_index(chosen, places)].flatten(1)


def _tensors(part: Part) -> list[fx.Node]:
    return [tensor for node in part.nodes for tensor in (*part.sources(node), result_of(node))]
