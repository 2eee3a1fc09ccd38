"""The stock partitioner's options, with its meanings."""

import pytest
import torch
from executorch.backends.xnnpack.partition import config as stock_configs
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType as StockPrecision
from executorch.devtools.etrecord import parse_etrecord
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from executorch.extension.pybindings import portable_lib
from torch import nn

import xnnlower
from tests.lowering import Model, assert_matches, check, export, lower, quantized
from xnnlower import ConfigPrecisionType, XnnpackPartitioner, runtime


def perceptron():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4), nn.Tanh()).eval()


X = torch.randn(2, 64)


def test_configs():
    lowered = check(perceptron(), X, configs=[stock_configs.LinearConfig, stock_configs.ReLUConfig], outside=["tanh"])
    assert "configs" in lowered.report[0].reason
    with pytest.raises(TypeError, match="configs"):
        XnnpackPartitioner(configs=["linear"])


def test_per_op_mode():
    check(perceptron(), X, per_op_mode=True, delegates=3)
    model = quantized(nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 4)), [X], dynamic=True)
    assert check(model, X, per_op_mode=True, delegates=2, tolerance=3e-2).datatypes("FullyConnected") == {"QDINT8"}


@pytest.mark.parametrize(
    "make",
    [
        xnnlower.XnnpackDynamicallyQuantizedPartitioner,
        lambda: XnnpackPartitioner(config_precisions=StockPrecision.DYNAMIC_QUANT),
        lambda: XnnpackPartitioner(config_precisions=[ConfigPrecisionType.DYNAMIC_QUANT]),
    ],
)
def test_dynamic_precision_only(make):
    model = quantized(perceptron(), [X], dynamic=True)
    check(model, X, partitioner=make(), outside=["relu", "tanh"], delegates=2, tolerance=3e-2)


def test_static_and_float_precision_only():
    model = quantized(Model(lambda m, x: m.layer(x).relu().atan().exp(), layer=nn.Linear(64, 4)), [X])
    static = check(
        model, X, partitioner=xnnlower.XnnpackQuantizedPartitioner(), outside=["atan", "exp"], tolerance=3e-2
    )
    assert static.datatypes("FullyConnected") == {"QINT8"}
    floating = lower(export(model, [X]), partitioner=xnnlower.XnnpackFloatingPointPartitioner())
    assert "Exp" in floating.ops
    assert "Convert" not in floating.ops


@pytest.mark.parametrize("flow", ["transform", "to_backend"])
def test_linear_weights_as_delegate_inputs(flow):
    lowered = check(perceptron(), X, force_non_static_weights_for_f32_linear=True, flow=flow)
    assert len(lowered.graphs[0].inputs) == 5


def test_verbose(capsys):
    lower(export(lambda x: x.relu().atan(), [X]), verbose=True)
    assert "aten.atan.default" in capsys.readouterr().err


def test_unknown_option_warns():
    with pytest.warns(UserWarning, match="has_dynamic_shapes"):
        XnnpackPartitioner(has_dynamic_shapes=True)


def test_weights_in_an_external_file(tmp_path):
    model = perceptron()
    module = export(model, [X]).module()
    delegate_external_constants_pass_unlifted(module, lambda node: "weights")
    exported = torch.export.export(module, (X,), strict=True)
    program = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()
    pte, ptd = tmp_path / "model.pte", tmp_path / "weights.ptd"
    pte.write_bytes(program.buffer)
    program.write_tensor_data_to_file(tmp_path)
    assert pte.stat().st_size < model[0].weight.nbytes < ptd.stat().st_size
    assert_matches(portable_lib._load_for_executorch(str(pte), str(ptd)).forward([X]), model(X).detach())
    assert_matches([torch.from_numpy(runtime.load(pte, data=[ptd])(X.numpy())[0])], model(X).detach())


def test_etrecord_leads_back_to_the_users_nodes(tmp_path):
    edge = to_edge_transform_and_lower(
        export(perceptron(), [X]), partitioner=[XnnpackPartitioner()], generate_etrecord=True
    )
    edge.to_executorch().get_etrecord().save(tmp_path / "record")
    record = parse_etrecord(str(tmp_path / "record"))
    names = {node.meta.get("debug_handle"): node.name for node in record.edge_dialect_program.graph.nodes}
    (delegate,) = record._delegate_map["forward"].values()
    assert delegate["name"] == "XnnpackBackend"
    origins = [[names[handle].split("_")[1] for handle in handles] for handles in delegate["delegate_map"].values()]
    assert origins == [["linear", "relu"], ["linear"], ["tanh"]]
