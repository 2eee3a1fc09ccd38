import pytest
import torch
from torch import nn
from torch.export import Dim

from tests import shortcuts
from tests.lowering import Model, export, lower


@pytest.mark.parametrize("flow", ["transform", "to_backend"])
def test_the_shortcuts_change_no_byte(flow):
    def forward(model, x, counts):
        y = model.norm(model.layer(x).flatten(2).transpose(1, 2)).erf()
        return y.sum(0).t() * 2 + counts, nn.functional.scaled_dot_product_attention(y, y, y)

    model = Model(forward, layer=nn.Conv2d(3, 8, 3), norm=nn.LayerNorm(8))
    inputs, dynamic = [torch.randn(2, 3, 6, 6), torch.arange(16)], [{0: Dim("batch", max=4)}, None]
    with_them = lower(export(model, inputs, dynamic), flow).pte
    with shortcuts.not_taken():
        assert lower(export(model, inputs, dynamic), flow).pte == with_them
