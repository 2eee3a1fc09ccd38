"""Only what is read is computed."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, quantized


def products(lowered):
    """The multiply-adds of all layers and matrix products, at the example's sizes."""
    (graph,), total = lowered.graphs, 0
    for node in graph.nodes:
        source, *others = (graph.values[value].dims for value in node.inputs)
        results = math.prod(graph.values[node.outputs[0]].dims)
        if node.op.name in ("FullyConnected", "BatchMatrixMultiply"):
            total += results * source[-1]
        elif node.op.name in ("Conv2d", "ConvTranspose2d"):
            total += results * math.prod(others[0][1:])
    return total


def classifier(token):
    def forward(m, x):
        heads = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
        x = m.norm(x + m.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return m.head((x + m.mlp(x))[:, token])

    mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
    return Model(
        forward, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32), norm=nn.LayerNorm(32), mlp=mlp, head=nn.Linear(32, 4)
    )


# Of one token's 12,288 products in the block's layers, its key and value take 2,048.
@pytest.mark.parametrize(("batch", "token"), [(1, 0), (3, 0), (2, -1)])
def test_a_classifier_computes_one_token_of_its_last_layer(batch, token):
    assert products(check(classifier(token), torch.randn(batch, 40, 32))) < batch * 40 * 2500


@pytest.mark.parametrize("dynamic", [{1: Dim("n", max=64)}, {0: Dim("b", max=4), 1: Dim("n", max=64)}])
def test_so_it_does_at_any_length(dynamic):
    others = [(torch.randn(2, 1, 32),), (torch.randn(2 + (0 in dynamic), 64, 32),)]
    lowered = check(classifier(0), torch.randn(2, 40, 32), dynamic=[dynamic], others=others)
    assert products(lowered) < 2 * 40 * 2500


LAYERS = {
    "padded": lambda: nn.Conv2d(8, 8, 3, padding=1),
    "strided and dilated": lambda: nn.Conv2d(8, 8, 3, 2, 3, dilation=2),
    "transposed": lambda: nn.ConvTranspose2d(8, 8, 4, 2, 1),
    "transposed with an extra row": lambda: nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1),
    "pooling": lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    "enlarged": lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "repeated": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.PixelShuffle(2)),
    "reflected": lambda: nn.Sequential(nn.ReflectionPad2d(2), nn.ConstantPad2d(1, 0.5)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_crops_move_back_through_layers(name):
    crops = [(slice(0, 3), slice(None)), (slice(5, 9), slice(7, 12)), (slice(-3, None), slice(-5, None))]
    chains = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), LAYERS[name]()) for _ in crops]
    whole = Model(lambda m, x: [chain(x) for chain in m.chains], chains=nn.ModuleList(chains))
    cropped = Model(lambda m, x: [y[..., a, b] for y, (a, b) in zip(m.whole(x), crops, strict=True)], whole=whole)
    x = torch.randn(1, 8, 32, 32)
    lowered = check(cropped, x, target="armv9.2")
    (graph,) = lowered.graphs
    tanh = [graph.values[node.outputs[0]].dims for node in graph.nodes if node.op.name == "Tanh"]
    assert len(tanh) == 3 and all(math.prod(shape) < 0.5 * x.numel() for shape in tanh)


def test_unread_outputs_of_a_layer_leave_the_file():
    lowered = check(Model(lambda m, x: m.layer(x).tanh()[:, 32:64], layer=nn.Linear(256, 256)), torch.randn(8, 256))
    assert len(lowered.pte) < 256 * 256 * 4 / 6


def test_a_value_that_another_reader_needs_stays_whole():
    model = Model(lambda m, x: ((y := m.layer(x)).tanh()[:2], y.sum(0)), layer=nn.Linear(32, 32))
    assert 20 * 32 * 32 <= products(check(model, torch.randn(20, 32))) < 22 * 32 * 32


@pytest.mark.parametrize("dynamic", [False, True])
def test_quantized_layers_compute_only_their_rows(dynamic):
    x = torch.randn(1, 40, 32)
    model = Model(lambda m, x: m.b(m.a(x).relu())[:, 0], a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    assert products(check(quantized(model, [x], dynamic=dynamic), x, tolerance=3e-2)) == 2 * 32 * 32


def window(length, width):
    return torch.ones(length, length, dtype=torch.bool).tril().triu(1 - width)


@pytest.mark.parametrize(
    ("attend", "share"),
    [
        (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), 0.63),
        (lambda *x: F.scaled_dot_product_attention(*x, attn_mask=window(512, 64)), 0.35),
        (lambda q, k, v: (q @ k.mT / 4 + torch.full((512, 512), -math.inf).triu(1)).softmax(-1) @ v, 0.63),
    ],
    ids=["causal", "window", "written out"],
)
def test_attention_skips_its_closed_blocks(attend, share):
    assert products(check(attend, *torch.randn(3, 1, 2, 512, 16).unbind())) < (share + 0.02) * 2 * 2 * 512 * 512 * 16


def test_a_nan_behind_the_mask_reaches_every_row_as_in_eager():
    def attend(x):
        return (x @ x.mT + torch.full((256, 256), -math.inf).triu(1)).softmax(-1) @ x.sqrt()

    x = torch.rand(1, 256, 8)
    x[0, -1, 0] = -1
    check(attend, x)


@pytest.mark.parametrize(("middle", "folds"), [(64, True), (4, False)])
def test_two_products_become_one_where_that_is_less_work(middle, folds):
    model = Model(
        lambda m, x: (m.linears(x), m.convolutions(x)),
        linears=nn.Sequential(nn.Linear(16, middle), nn.Linear(middle, 16)),
        convolutions=nn.Sequential(nn.Conv2d(16, middle, 3), nn.Conv2d(middle, 16, 1)),
    )
    ops = check(model, torch.randn(1, 16, 8, 16), target="armv9.2").ops
    assert ops["FullyConnected"] + ops["Conv2d"] == (2 if folds else 4)
