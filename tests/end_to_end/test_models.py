"""Real architectures, made small."""

import pytest
import torch
import torchvision
import transformers
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import Dim

from tests.lowering import Model, assert_matches, check, export, load_stock, with_statistics
from xnnlower import XnnpackPartitioner

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}


def tokens(length):
    return torch.randint(50, (1, length)), (torch.arange(length) < length - 1).long()[None]


def test_mobile_classifier():
    block = torchvision.models.mobilenetv3.InvertedResidualConfig
    blocks = [block(16, 3, 16, 16, True, "RE", 2, 1, 1), block(16, 5, 40, 16, True, "HS", 1, 1, 1)]
    model = with_statistics(torchvision.models.MobileNetV3(blocks, 32, 10))
    assert check(model, torch.randn(1, 3, 32, 32)).ops["StaticTranspose"] == 1


def test_shifted_windows():
    model = torchvision.models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [3, 3], num_classes=4).eval()
    check(model, torch.randn(1, 3, 14, 14))


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: transformers.BertModel(transformers.BertConfig(vocab_size=50, **SMALL)), {}),
        (
            lambda: transformers.LlamaModel(transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, **SMALL)),
            {"use_cache": False},
        ),
    ],
    ids=["bert", "llama"],
)
def test_text_model_with_a_dynamic_length(build, options):
    model = Model(lambda m, ids, mask: m.body(ids, mask, **options).last_hidden_state, body=build())
    length = {1: Dim("length", min=2, max=40)}
    lowered = check(
        model, *tokens(8), dynamic=[length, length], others=[tokens(2), tokens(19), tokens(40)], outside=None
    )
    left = {name.split(".")[-2] for name in lowered.outside}
    assert "embedding" in left
    assert not left & {"linear", "addmm", "bmm", "_softmax", "native_layer_norm", "mul", "mean", "cos", "where"}


@torch.no_grad()
def test_decoding_with_a_cache():
    def step(m, x, position):
        keys = m.keys.index_copy_(1, position, m.project(x))
        return torch.nn.functional.scaled_dot_product_attention(x, keys, keys, (torch.arange(4) <= position)[None])

    model = Model(step, project=torch.nn.Linear(8, 8), keys=torch.zeros(1, 4, 8))
    steps = [(torch.randn(1, 1, 8), torch.tensor([position])) for position in range(4)]
    edge = to_edge_transform_and_lower(export(model, steps[0]), partitioner=[XnnpackPartitioner()])
    run = load_stock(
        edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["keys"])])).buffer
    )
    assert len(edge.exported_program().graph.find_nodes(op="get_attr")) == 2
    for inputs in steps:
        assert_matches(run(*inputs), model(*inputs))
