"""Descriptions of random graphs and of the options to lower them with. A seed always gives the same batch."""

import dataclasses
import random

from tests.differential.graphs import Description, Graph, Input, Options
from tests.differential.operations import OPERATIONS
from xnnlower.backend.target import TARGET_NAMES

BATCH = 8
_SIZES = range(1, 9)
_LONG_SIZES = (24, 33, 58, 64, 96, 130)  # Some rules and kernels begin only at a longer axis.
_HEAVY = ("heavy_convolution", "heavy_linear")
_STEEP = ("steep_at_zero", "steep_at_a_bound")
_LIGHT = [name for name in OPERATIONS if name not in _HEAVY]
_LIGHT += ["permute", "convolution", "convolution", "pooling", "linear", "reshape", "binary"]
# No test for NaN is among them: one anywhere in a program keeps all of its layers as they are.
_BETWEEN_LAYERS = ("activation", "binary", "with_constant", "with_scalar", "norm", "pooling", "pad", "slicing", "join")
_BETWEEN_LAYERS += ("permute", "resize", "reduction", "along_an_axis", "attention", "convolution", "mathematics")


@dataclasses.dataclass(frozen=True)
class Batch:
    """Graphs that share one program, since much of a lowering's cost is fixed."""

    options: Options
    descriptions: tuple

    def of(self, *descriptions):
        return Batch(self.options, descriptions)


def batch_of(seed):
    draw = random.Random(seed)
    options = options_of(draw)
    describe, descriptions = draw.choice([_light, _light, _layered]), []
    while len(descriptions) < BATCH:
        description = describe(draw)
        if len(Graph(description, options).steps) >= 2:
            descriptions.append(description)
    return Batch(options, tuple(descriptions))


def options_of(draw):
    return Options(
        flow=draw.choice(["transform", "transform", "to_backend"]),
        target=draw.choice(["any", *TARGET_NAMES]),
        precision=draw.choice(["fp32", "fp32", "fp16"]),
        runtime=draw.choice([None, None, None, "1.0", "1.1", "1.3", "1.4.1", "1.5", "1.5"]),
        also_without_passes=draw.random() < 0.25,
        threads=draw.choice([None, None, 1, 8]),
        max_memory=draw.choice([None] * 5 + [0.001]),  # Out of reach, so that whatever can runs in bands.
    )


def _light(draw):
    """Any operations, on small tensors of any rank and type."""
    inputs = tuple(_small_input(draw) for _ in range(draw.randint(1, 2)))
    steps = [_step(draw, _LIGHT, draw.choice([0, 0, 0, 0, 1, 2, 3])) for _ in range(draw.randint(2, 7))]
    if draw.random() < 0.25:
        steps.append(_step(draw, _STEEP))
    return Description(inputs, tuple(steps), _outputs(draw), _quantization(draw))


def _small_input(draw):
    rank = draw.choice([4, 3, 4, 2, 4, 5, 3, 1, 0, 6, 7])
    shape = [draw.choice(_SIZES) if rank <= 5 else draw.randint(1, 3) for _ in range(rank)]
    if draw.random() < 1 / 3:
        shape = [draw.choice(_SIZES) for _ in range(draw.randint(0, 3))]
        shape.insert(draw.randint(0, len(shape)), draw.choice(_LONG_SIZES))
    return Input(
        tuple(shape),
        draw.choice(["float32"] * 12 + ["float16", "float16", "uint8", "int32", "bool", "int64"]),
        channels_last=draw.random() < 0.25,
        dynamic=draw.choice([()] * 24 + [(0,), (1,), (2,), (2, 3), (2, 3), (0, 1)]),
        blank=draw.choice([None] * 9 + ["end", "borders", "all"]),
    )


def _layered(draw):
    """Layers that are large enough to be approximated, and readers that would magnify that."""
    image = (1, draw.choice([16, 16, 24, 32, 32, 3]), draw.randint(14, 24), draw.randint(14, 24))
    sound, tokens = (1, draw.choice([24, 32]), draw.randint(200, 400)), (draw.randint(8, 200), draw.choice([32, 64]))
    shape = draw.choice([image, image, image, image, sound, tokens, tokens])
    layer = ["heavy_linear" if shape is tokens else "heavy_convolution"]
    source = Input(
        shape,
        draw.choice(["float32"] * 15 + ["float16"]),
        channels_last=draw.random() < 0.25,
        dynamic=(0,) if shape is tokens and draw.random() < 0.2 else (),
        blank=draw.choice([None, "end", "end", "borders"]),
        size=draw.choice([1, 1, 10]),
    )
    chances = [(0.6, ["unchanged"]), (1, layer), (0.4, _BETWEEN_LAYERS), (0.3, layer), (0.75, _STEEP), (0.35, layer)]
    chances.append((0.25, ["slicing"]))
    steps = tuple(_step(draw, names) for chance, names in chances if draw.random() < chance)
    return Description((source,), steps, _outputs(draw) if draw.random() < 0.3 else (), _quantization(draw))


def _step(draw, names, back=0):
    return draw.choice(names), back, draw.randint(0, 5), draw.randrange(2**20)


def _outputs(draw):
    return tuple(draw.randint(0, 6) for _ in range(draw.randint(0, 2)))


def _quantization(draw):
    return draw.choice([None] * 9 + ["static", "static", "static", "dynamic", "weights"])
