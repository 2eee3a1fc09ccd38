"""The steps of random graphs.

Each takes a `Draw` and the example of its first operand, and returns a function of two tensors. A step that eager
rejects is skipped, so most need not check that their draw fits.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch.nn import functional as F
from torchvision import ops

decomposed = torch.ops.quantized_decomposed
OPERATIONS = {}


@dataclasses.dataclass(frozen=True)
class Operation:
    build: Callable
    exact: bool = False  # It only moves or picks elements.
    needs_exact: bool = False  # It jumps, so a rounding difference in its operand would look like a fault.
    magnifies: bool = False  # It is steep at zero, so the zeros of a blank region must reach it as zeros.
    is_respelled: bool = False  # It runs only if the partitioner sees it before it is decomposed.
    # How far a correct result may be off, in roundings of its largest element.
    float32_roundings: float = 4
    float16_roundings: float = 1


def operation(**facts):
    def register(function):
        OPERATIONS[function.__name__] = Operation(function, **facts)
        return function

    return register


@operation()
def activation(draw, x):
    function = draw.choice([
        *(F.relu, F.relu6, F.hardswish, F.hardsigmoid, F.silu, F.mish, F.gelu, F.selu, F.logsigmoid, F.softsign),
        *(torch.sigmoid, torch.tanh, torch.abs, torch.neg, torch.square),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.elu(x, 0.3),
        lambda x: F.celu(x, 2.0),
        lambda x: F.leaky_relu(x, 0.1),
        lambda x: F.leaky_relu(x, -2.0),
        lambda x: F.softplus(x, 2.0),
        lambda x: F.hardtanh(x, -0.5, 0.25),
        lambda x: x.clamp(max=0.5),
    ])  # fmt: skip
    return lambda x, y: function(x)


@operation()
def mathematics(draw, x):
    exponent = draw.choice([-2, -1, -0.5, 0, 0.5, 1, 1.5, 1.7, 3, 4])
    function = draw.choice([
        *(torch.sqrt, torch.rsqrt, torch.log, torch.log2, torch.log10, torch.log1p, torch.reciprocal),
        *(torch.sin, torch.cos, lambda x: torch.exp(-x), lambda x: 0.5**x, lambda x: x**exponent),
    ])  # fmt: skip
    return lambda x, y: function(x.abs() + 0.5)


@operation(exact=True, needs_exact=True)
def rounding(draw, x):
    function = draw.choice([torch.floor, torch.ceil, torch.trunc, torch.sign, lambda x: x.half().to(x.dtype)])
    return lambda x, y: function(x)


def _arithmetic(draw):
    return draw.choice([
        *(torch.add, torch.add, torch.sub, torch.mul, torch.mul, torch.minimum, torch.maximum),
        lambda a, b: torch.add(a, b, alpha=-1.5),
        lambda a, b: torch.rsub(a, b, alpha=2),
        lambda a, b: a / (b.abs() + 1),
        lambda a, b: a.clamp(min=b),
    ])  # fmt: skip


@operation()
def binary(draw, x):
    function = _arithmetic(draw)
    return lambda x, y: function(x, y if _broadcasts(x, y) else x.sigmoid())


def _broadcasts(x, y):
    return all(a == b or a == 1 or b == 1 for a, b in zip(reversed(x.shape), reversed(y.shape), strict=False))


@operation()
def with_constant(draw, x):
    shape = [size if draw.random() < 0.5 else 1 for size in x.shape][draw.randint(0, x.dim()) :]
    function, constant, swap = _arithmetic(draw), draw.constant(shape, x.dtype), draw.random() < 0.3
    return lambda x, y: function(constant, x) if swap else function(x, constant)


@operation()
def with_scalar(draw, x):
    value = draw.choice([0, 1, -1, 0.5, 3, -2.5])
    function = draw.choice([lambda x: x + value, lambda x: x * value, lambda x: value - x, lambda x: x / (value or 7)])
    return lambda x, y: function(x)


@operation(exact=True, needs_exact=True)
def selection(draw, x):
    compare = draw.choice([torch.gt, torch.ge, torch.lt, torch.le, torch.eq, torch.ne])
    mask, style = draw.constant(x.shape[-1:], torch.float32) > 0, draw.randrange(4)

    def select(x, y):
        condition = compare(x, 0.25) if style % 2 else compare(x, x.flip(-1)) | mask
        return torch.where(condition, x, -x) if style < 2 else x.masked_fill(~condition, 2.0)

    return select


@operation(exact=True)
def permute(draw, x):
    order = draw.sample(range(x.dim()), x.dim())
    return lambda x, y: x.permute(order)


@operation(exact=True)
def reshape(draw, x):
    axis, style = draw.axis(x), draw.randrange(6)
    if style == 0:
        return lambda x, y: x.unsqueeze(axis)
    if style == 1:
        return lambda x, y: x.squeeze()
    if style == 2:
        return lambda x, y: x.flatten(axis, min(axis + 1, x.dim() - 1))
    if style == 3:
        factor = draw.choice([n for n in (1, 2, 3, 4) if x.shape[axis] % n == 0])
        return lambda x, y: x.unflatten(axis, (factor, -1))
    if style == 4:
        return lambda x, y: x.flatten(axis)
    shape = draw.sample(list(x.shape), x.dim())
    return lambda x, y: x.reshape(shape)


@operation(exact=True)
def copies(draw, x):
    axis, times = draw.axis(x), draw.choice([2, 3, 6])
    repeats = [draw.choice([1, 1, 2]) for _ in range(x.dim() + draw.randint(0, 1))]
    return draw.choice([
        lambda x, y: x.unsqueeze(axis).expand(*x.shape[:axis], times, *x.shape[axis:]),
        lambda x, y: x.repeat(repeats),
        lambda x, y: x.repeat_interleave(times, axis),
        lambda x, y: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x.clone(),
        lambda x, y: torch.ones_like(x) + x.detach(),
    ])  # fmt: skip


@operation(exact=True)
def slicing(draw, x):
    axis = draw.axis(x)
    size = x.shape[axis]
    start, shift = draw.randrange(size), draw.randint(-3, 3)
    cut = slice(
        draw.choice([None, start, start - size]), draw.choice([None, None, start + 2, -1]), draw.choice([1, 1, 2, 3])
    )
    index = (slice(None),) * axis + (cut,)
    indices = torch.tensor([draw.randrange(size) for _ in range(draw.randint(1, 5))])

    def assign(x, y):
        x = x.clone()
        x[index] = -x[index]
        return x

    return draw.choice([
        lambda x, y: x[index],
        lambda x, y: x[index],
        lambda x, y: x.select(axis, start),
        lambda x, y: x.chunk(2, axis)[-1],
        lambda x, y: torch.stack(x.unbind(axis)[:3], -1),
        lambda x, y: x.roll(shift, axis),
        lambda x, y: x.flip(axis),
        lambda x, y: x.index_select(axis, indices),
        assign,
    ])  # fmt: skip


@operation(exact=True)
def join(draw, x):
    axis, count, stack = draw.axis(x), draw.choice([1, 1, 2, 6]), draw.random() < 0.25

    def joined(x, y):
        fits = y.dim() == x.dim() and all(i == axis or y.shape[i] == x.shape[i] for i in range(x.dim()))
        return torch.stack([x, -x], axis) if stack else torch.cat([x, *[y if fits else -x] * count], axis)

    return joined


@operation(exact=True)
def pad(draw, x):
    mode = draw.choice(["constant", "constant", "reflect", "replicate", "circular"])
    axes = draw.randint(1, x.dim()) if mode == "constant" else max(x.dim() - 2, 1)
    amounts = [draw.randint(-1 if mode == "constant" else 0, 2) for _ in range(2 * min(axes, 3))]
    value = draw.choice([0.0, 0.0, 1.5]) if mode == "constant" else None
    return lambda x, y: F.pad(x, amounts, mode, value)


@operation(exact=True)
def shuffle(draw, x):
    function = draw.choice([F.pixel_shuffle, F.pixel_unshuffle, F.channel_shuffle])
    return lambda x, y: function(x, 2)


@operation()
def resize(draw, x):
    linear = ("linear", "bilinear", "trilinear")[x.dim() - 3]
    nearest = draw.choice(["nearest", "nearest-exact"])
    options = draw.choice([{"mode": nearest}, {"mode": linear}, {"mode": linear, "align_corners": True}])
    target = draw.choice([{"scale_factor": draw.choice([2.0, 3.0, 1.7, 0.5, 1.1])}, {"size": draw.randint(1, 9)}])
    return lambda x, y: F.interpolate(x, **target, **options)


@operation()
def reduction(draw, x):
    axes = draw.sample(range(x.dim()), draw.randint(min(1, x.dim()), x.dim()))
    function = draw.choice([torch.mean, torch.mean, torch.sum, torch.amax, torch.amin, torch.var, torch.std])
    keepdim, subtract = draw.random() < 0.5, draw.random() < 0.3
    return lambda x, y: x - function(x, axes, keepdim=True) if subtract else function(x, axes, keepdim=keepdim)


@operation()
def along_an_axis(draw, x):
    axis = draw.axis(x)
    function = draw.choice(
        [F.softmax, F.log_softmax, F.glu, lambda x, d: F.normalize(x, dim=d), lambda x, d: x.max(d)[0]]
    )
    return lambda x, y: function(x, axis)


@operation()
def norm(draw, x):
    shape = x.shape[-draw.randint(1, 2) :]
    weight, bias = draw.constant(shape, x.dtype), draw.constant(shape, x.dtype)
    if x.dim() < 3 or draw.random() < 0.4:
        return draw.choice(
            [lambda x, y: F.layer_norm(x, shape, weight, bias), lambda x, y: F.rms_norm(x, shape, weight)]
        )
    scale, shift, center = (draw.constant(x.shape[1:2], x.dtype) for _ in range(3))
    groups, spread = draw.choice([n for n in (1, 2, 3) if x.shape[1] % n == 0]), scale.abs() + 0.5
    return draw.choice([
        lambda x, y: F.batch_norm(x, center, spread, scale, shift),
        lambda x, y: F.group_norm(x, groups, scale, shift),
        lambda x, y: F.instance_norm(x),
        lambda x, y: F.prelu(x, scale),
    ])  # fmt: skip


@operation()
def pooling(draw, x):
    count, kind = draw.choice([n for n in (1, 2, 3) if x.dim() - n in (1, 2)]), draw.choice(["max", "avg"])
    if draw.random() < 0.25:
        size = [draw.randint(1, 4) for _ in range(count)]
        return lambda x, y: getattr(F, f"adaptive_{kind}_pool{count}d")(x, size)
    kernel = [draw.choice([1, 2, 2, 3, 3, 4, 9]) for _ in range(count)]
    options = {
        "stride": [draw.choice([1, 2, 3, k]) for k in kernel],
        "padding": [draw.randint(0, k // 2) for k in kernel],
        "ceil_mode": draw.random() < 0.4,
        **({"dilation": draw.randint(1, 2)} if kind == "max" else {"count_include_pad": draw.random() < 0.5}),
    }
    return lambda x, y: getattr(F, f"{kind}_pool{count}d")(x, kernel, **options)


@operation(float16_roundings=2)
def convolution(draw, x):
    count, channels, transposed = x.dim() - 2, x.shape[1], draw.random() < 0.2
    groups = draw.choice([1, 1, channels, math.gcd(channels, 2)])
    kernel = (
        [draw.choice([1, 1, 2, 3, 3, 7, 31 if count == 1 else 7])] * count
        if draw.random() < 0.6
        else [draw.randint(1, 3) for _ in range(count)]
    )
    outputs = groups * draw.choice([1, 1, 2, 4])
    shape = (channels, outputs // groups) if transposed else (outputs, channels // groups)
    weight = draw.weight((*shape, *kernel), x.dtype, axis=None if transposed else 0)
    bias = draw.constant([outputs], x.dtype) if draw.random() < 0.7 else None
    options = {
        "stride": draw.choice([1, 1, 2, kernel]),
        "padding": [draw.choice([0, k // 2, k // 2]) for k in kernel],
        "dilation": draw.choice([1, 1, 2]),
        "groups": groups,
        **({"output_padding": draw.randint(0, 1)} if transposed else {}),
    }
    function = getattr(F, f"conv{'_transpose' * transposed}{count}d")
    activation, quantize = draw.choice([F.relu, lambda x: x]), draw.dynamic_quantization()
    return lambda x, y: activation(function(quantize(x), weight(), bias, **options))


@operation(float16_roundings=2)
def linear(draw, x):
    outputs = draw.choice([1, 3, 4, 8, x.shape[-1]])
    weight = draw.weight((outputs, x.shape[-1]), x.dtype, axis=0)
    bias, quantize = draw.constant([outputs], x.dtype) if draw.random() < 0.7 else None, draw.dynamic_quantization()
    return draw.choice([lambda x, y: F.linear(quantize(x), weight(), bias), lambda x, y: x @ weight().T])


@operation(float16_roundings=2)
def matmul(draw, x):
    left = draw.constant([*[size if draw.random() < 0.5 else 1 for size in x.shape[:-2]], 3, x.shape[-2]], x.dtype)
    return draw.choice([
        lambda x, y: x @ x.transpose(-1, -2),
        lambda x, y: x.transpose(-1, -2) @ x.sigmoid(),
        lambda x, y: x @ (y if y.dim() > 1 and y.shape[-2] == x.shape[-1] else x.transpose(-1, -2)),
        lambda x, y: left @ x,
        lambda x, y: x.transpose(-1, -2) @ left.transpose(-1, -2),
    ])  # fmt: skip


@operation()
def attention(draw, x):
    mask = draw.constant([x.shape[-2]] * 2, x.dtype)
    options = draw.choice([{}, {"is_causal": True}, {"attn_mask": mask}, {"attn_mask": mask > 0}, {"scale": 0.3}])
    return lambda x, y: F.scaled_dot_product_attention(x, x.sigmoid(), y if y.shape == x.shape else x, **options)


@operation()
def cast(draw, x):
    dtype = draw.choice([torch.float16, torch.float32])
    return lambda x, y: x.to(dtype)


@operation(float16_roundings=2)
def wide_depthwise(draw, x):
    """Along any axis, so that it often meets a dynamic one."""
    axis, taps, stride = draw.axis(x), draw.choice([27, 31, 55]), draw.choice([1, 1, 2])
    weight = draw.constant([4, 1, taps], x.dtype) / 4

    def convolve(x, y):
        rows = x.movedim(axis, -1).reshape(-1, 1, x.shape[axis]).expand(-1, 4, -1)
        return F.conv1d(rows, weight, None, stride, taps // 2, groups=4)

    return convolve


@operation(exact=True, needs_exact=True)
def step_after_arithmetic(draw, x):
    """On small whole numbers, where eager lands exactly on the step."""
    axis, divisor = draw.axis(x), draw.choice([3, 7, 41])
    arithmetic = draw.choice([
        lambda n: n.sum(axis),
        lambda n: n.clamp(max=1).mean(axis),
        lambda n: (n * divisor).unsqueeze(-1) @ n.unsqueeze(-2) / divisor,
        lambda n: n.square().sqrt(),
        lambda n: (2**n).log2(),
        lambda n: n * 0.1 * 10,
        lambda n: F.avg_pool1d(n.reshape(1, -1, 1).expand(-1, -1, divisor), divisor),
    ])  # fmt: skip
    step = draw.choice([torch.floor, torch.ceil, torch.Tensor.long, lambda y: y == 1, lambda y: y >= 2])
    return lambda x, y: step(arithmetic((x.float().abs() * 3).ceil().clamp(max=9))).to(x.dtype)


@operation(needs_exact=True)
def mixed_precision(draw, x):
    function = draw.choice([
        lambda h: (h * 300 * (h * 300)).clamp(max=1).float() + (h.float() * 300).square() * 1e-5,
        lambda h: h.tanh().clamp(min=2) * h.float().tanh(),
        lambda h: ((h * 3).float() + 5000).sin(),
        lambda h: (h / 3 == (h / 3).amin()).float(),
        lambda h: torch.add(h * 9, h * 9, alpha=-0.5).float(),
    ])  # fmt: skip
    return lambda x, y: draw.graph.disturb(function(x.half()), 1e-3).to(x.dtype)


@operation(needs_exact=True)
def guarded_nan(draw, x):
    axis = draw.axis(x)
    make = draw.choice([
        lambda x: x.floor() / x.floor(),
        lambda x: x.sqrt(),
        lambda x: x.masked_fill(x < 0.5, -math.inf).softmax(axis),
        lambda x: x.masked_fill(x < 0, math.nan),
    ])  # fmt: skip
    carry = draw.choice([
        *(lambda y: y, lambda y: (-y).exp(), lambda y: (y + 1).log(), lambda y: y.maximum(y * 0.5)),
        *(lambda y: y.amax(axis), lambda y: y.mean(axis), lambda y: F.avg_pool1d(y.reshape(1, -1), 2, 1, 1)),
    ])  # fmt: skip
    handle = draw.choice([torch.nan_to_num, lambda y: torch.where(y == y, y, 2), lambda y: torch.where(y > -9, y, 2)])
    return lambda x, y: handle(carry(make(x)))


@operation()
def running_sum(draw, x):
    axis = draw.axis(x)
    return lambda x, y: x.cumsum(axis)


@operation(exact=True)
def windows(draw, x):
    axis, size, step = draw.axis(x), draw.randint(1, 5), draw.randint(1, 3)
    return lambda x, y: x.unfold(axis, size, step)


@operation(exact=True, needs_exact=True)
def integers(draw, x):
    axis = draw.axis(x)
    make = draw.choice([
        lambda x: (x > 0).long(),
        lambda x: (x * 40).clamp(0, 255).round().to(torch.uint8),
        lambda x: x.clamp(-9, 9).int(),
        lambda x: x.argmax(axis, keepdim=True),
        lambda x: x.min(axis, keepdim=True)[1],
        lambda x: torch.arange(x.shape[-1]) * (x < 0),
    ])  # fmt: skip
    work = draw.choice([
        *(lambda n: n, lambda n: n.sum(axis), lambda n: n.cumsum(axis), lambda n: n * n - 3, lambda n: n.amax(axis)),
        *(lambda n: n.transpose(0, -1), lambda n: torch.cat([n, 1 - n], axis), lambda n: torch.where(n > 1, n, 7)),
    ])  # fmt: skip
    return lambda x, y: work(make(x)).to(x.dtype)


@operation(float16_roundings=2)
def normalized_image(draw, x):
    mean, deviation = draw.constant([x.shape[1], 1, 1], x.dtype), draw.constant([x.shape[1], 1, 1], x.dtype).abs() + 0.5
    weight, size = draw.constant([3, x.shape[1], 3, 3], x.dtype), (draw.randint(4, 20), draw.randint(12, 20))
    return lambda x, y: F.interpolate(F.conv2d((x / 3 - mean) / deviation, weight, padding=1), size, mode="bilinear")


@operation()
def sampling(draw, x):
    options = {"padding_mode": draw.choice(["zeros", "border"]), "align_corners": draw.random() < 0.5}
    return lambda x, y: F.grid_sample(x, torch.stack([x[:, 0], -x[:, -1]], -1), **options)


@operation(exact=True)
def unchanged(draw, x):
    """In a quantized graph, it makes the next step read integers."""
    return lambda x, y: x


# Winograd's transforms multiply the rounding errors.
@operation(float32_roundings=32, float16_roundings=3)
def heavy_convolution(draw, x):
    """With enough products that its other lowerings are ranked."""
    count, channels, outputs = x.dim() - 2, x.shape[1], draw.choice([16, 16, 24, 32, 32, 20])
    kernel = draw.choice([(3, 3)] * 8 + [(1, 3), (3, 1), (1, 1), (5, 5), (2, 2)])[:count]
    weight = draw.weight((outputs, channels, *kernel), x.dtype, axis=0, size=(channels * math.prod(kernel)) ** -0.5)
    bias = draw.constant([outputs], x.dtype) if draw.random() < 0.4 else None
    stride = draw.choice([1, 2] if channels < 8 else [1] * 7 + [2])
    padding = draw.choice([[k // 2 for k in kernel]] * 3 + [0])
    function, quantize = getattr(F, f"conv{count}d"), draw.dynamic_quantization()
    activation = draw.choice([F.relu, F.relu6, F.silu, *[lambda x: x] * 3])
    return lambda x, y: activation(function(quantize(x), weight(), bias, stride, padding))


@operation(float32_roundings=8, float16_roundings=2)
def heavy_linear(draw, x):
    outputs, gain = draw.choice([24, 32, 40, 64]), draw.choice([1, 1, 3])
    weight = draw.weight((outputs, x.shape[-1]), x.dtype, axis=0, size=gain * x.shape[-1] ** -0.5)
    bias, quantize = draw.constant([outputs], x.dtype) if draw.random() < 0.6 else None, draw.dynamic_quantization()
    return lambda x, y: F.linear(quantize(x), weight(), bias)


@operation(magnifies=True)
def steep_at_zero(draw, x):
    axis, small = draw.choice([min(1, x.dim() - 1), -1, draw.axis(x)]), draw.choice([1e-12, 1e-8, 1e-5])
    function = draw.choice([
        lambda x: F.normalize(x, dim=axis),
        lambda x: F.layer_norm(x.movedim(axis, -1), [x.shape[axis]], eps=small),
        lambda x: x * (x.square().mean(axis, keepdim=True) + small).rsqrt(),
        lambda x: (x.square().sum(axis) + small).log(),
        lambda x: (x.abs() + small).log(),
        lambda x: x.abs().clamp(min=small).log10(),
        lambda x: x.abs().sqrt(),
        lambda x: x.abs() ** 0.3,
        lambda x: x / (x.abs() + small),
        lambda x: x / (x.abs().amax(axis, keepdim=True) + small),
        *(torch.floor, torch.ceil, torch.sign, lambda x: (x > 0).float()),
    ])  # fmt: skip
    return lambda x, y: function(x.float())


@operation()
def steep_at_a_bound(draw, x):
    """What these read may be off by a rounding of float32, but not by one of float16, and never past its bounds."""
    axis = draw.choice([-1, draw.axis(x)])
    share = draw.choice([torch.sigmoid, lambda x: x.softmax(axis)])
    wave = draw.choice([torch.sin, torch.cos, torch.tanh, lambda x: (x / 50).cos()])
    of_share = draw.choice([
        lambda p: (p + 1e-8).log(),
        lambda p: (p.clamp(min=1e-5) / (1 - p).clamp(min=1e-5)).log(),
        lambda p: (p + 1e-8).rsqrt() / 100,
        lambda p: (1 - p).sqrt(),
    ])  # fmt: skip
    of_wave = draw.choice([torch.asin, torch.acos, lambda y: (1 - y.square()).sqrt(), lambda y: (1 - y).sqrt()])

    def read_share(x, y):
        p = share(x.float())
        return of_share(draw.graph.disturb(p, 1e-6, relative=True, bounds=(0, 1)))

    def read_wave(x, y):
        return of_wave(draw.graph.disturb(wave(x.float()), 1e-6, bounds=(-1, 1)))

    return draw.choice([read_share, read_share, read_wave])


@operation(needs_exact=True)
def saturated(draw, x):
    function = draw.choice([torch.sigmoid, torch.tanh, lambda x: F.silu(x.clamp(max=1)), lambda x: F.elu(-x.abs())])
    factor = draw.choice([1e4, 1e12, 1e30])
    return lambda x, y: function(x.float() * factor)


@operation(float32_roundings=16, float16_roundings=2)
def spectrum(draw, x):
    """ExecuTorch has few kernels for complex numbers, so they must be respelled before it decomposes them."""
    if draw.graph.options.flow != "transform" or draw.graph.description.is_dynamic:
        raise ValueError("complex numbers need the transforming flow and a static length")
    length = x.shape[-1]
    bins = length // 2 + 1
    kept, mask = draw.randint(1, bins), draw.constant([bins], torch.float32) > 0

    def assign(z):
        z = z.clone()
        z[..., kept:] = 0
        return z

    edit = draw.choice([
        *(assign, lambda z: z * z / length, lambda z: z * z.abs().sigmoid(), lambda z: z.conj() * 0.5),
        lambda z: torch.where(mask, z, 0),
        lambda z: z.masked_fill(mask, 0),
        lambda z: F.pad(z[..., :kept], (0, bins - kept)),
    ])  # fmt: skip
    return lambda x, y: torch.fft.irfft(edit(torch.fft.rfft(x.float())), length)


@operation(exact=True)
def from_the_end(draw, x):
    axis, count = draw.axis(x), draw.randint(1, 3)
    index = draw.choice([-count, slice(-count, None), slice(None, -count), slice(1, -count), slice(-count - 1, -1)])
    return lambda x, y: x[(slice(None),) * axis + (index,)]


@operation()
def patches(draw, x):
    window = [(draw.randint(low, high), draw.randint(low, high)) for low, high in ((1, 3), (1, 2), (0, 1), (1, 3))]
    return draw.choice(
        [lambda x, y: F.unfold(x, *window), lambda x, y: F.fold(F.unfold(x, *window), x.shape[2:], *window)]
    )


@operation(exact=True, needs_exact=True, is_respelled=True)
def picked(draw, x):
    """The values decide how many rows there are, and there may be none."""
    axis, least = draw.choice([0, 0, draw.axis(x)]), draw.choice([0.0, 0.5, 100.0])

    def firsts(x):
        return x.movedim(axis, 0).reshape(x.shape[axis], -1)[:, 0]

    return draw.choice([
        lambda x, y: x[(slice(None),) * axis + (firsts(x) > least,)],
        lambda x, y: x[(slice(None),) * axis + (firsts(x) > least,)],
        lambda x, y: x.index_select(axis, (firsts(x) > least).nonzero().squeeze(1)),
        lambda x, y: x.repeat_interleave(firsts(x).float().clamp(0, 2).long(), axis),
        lambda x, y: x[(slice(None),) * axis + ((firsts(x).float() * 2).clamp(-2, 1).long(),)],
    ])  # fmt: skip


@operation(exact=True, needs_exact=True, is_respelled=True)
def sort(draw, x):
    axis, descending, part = draw.axis(x), draw.random() < 0.5, draw.randint(0, 1)
    return lambda x, y: x.sort(dim=axis, descending=descending, stable=True)[part].to(x.dtype)


@operation(needs_exact=True, is_respelled=True, float32_roundings=8, float16_roundings=2)
def experts(draw, x):
    """Each row picks one or two matrices, large enough not to be copied. Some are picked by none."""
    weights, choices = draw.constant([draw.randint(3, 5), 64, 64], x.dtype) / 8, draw.randint(1, 2)
    product = draw.choice([
        lambda rows, chosen: torch.einsum("ti,tkio->tko", rows, weights[chosen]),
        lambda rows, chosen: torch.bmm(weights[chosen[:, 0]], rows[..., None]),
    ])  # fmt: skip

    def routed(x, y):
        rows = F.pad(x.flatten(0, -2), (0, 64))[:, :64]
        return product(rows, (rows[:, :choices].float() * 2).clamp(-1, 2).long())

    return routed


@operation(is_respelled=True, float32_roundings=16, float16_roundings=4)
def recurrent(draw, x):
    assert x.dim() == 3 and x.shape[1] <= 8  # A fixed length is unrolled.
    (layer, gates), width, directions = draw.choice([(torch.lstm, 4), (torch.gru, 3)]), 4, draw.randint(1, 2)
    shapes = [(gates * width, x.shape[2]), (gates * width, width), (gates * width,), (gates * width,)] * directions
    weights = [draw.constant(shape, x.dtype) / x.shape[2] ** 0.5 / 2 for shape in shapes]

    def run(x, y):
        state = x.new_zeros(directions, x.shape[0], width)
        return layer(x, [state, state] if gates == 4 else state, weights, True, 1, 0.0, False, directions == 2, True)[0]

    return run


@operation(needs_exact=True, is_respelled=True, float32_roundings=16)
def detector_end(draw, x):
    assert x.dtype == torch.float32 and x.dim() in (2, 4)  # torchvision checks no rank, and reads out of bounds.
    threshold, options = (
        draw.choice([0.0, 0.3, 0.5]),
        (draw.randint(1, 3), 1.0, draw.randint(0, 2), draw.random() < 0.5),
    )
    regions = torch.cat([torch.zeros(3, 1), draw.constant([3, 4], x.dtype).cumsum(1).abs() * 2], 1)

    def suppressed(x, y):
        corners = x[:, :2].round()
        return x[ops.nms(torch.cat([corners, corners + 2], 1), x[:, -1].round(), threshold)]

    return suppressed if x.dim() == 2 else lambda x, y: ops.roi_align(x, regions, *options)


@operation()
def unsupported(draw, x):
    return draw.choice([lambda x, y: x.atan(), lambda x, y: x.erf(), lambda x, y: x[:0]])
