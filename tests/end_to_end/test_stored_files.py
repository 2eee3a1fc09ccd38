"""Files that earlier releases wrote. They must keep loading, so never write them again: add new ones beside them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.lowering import assert_matches, check, load_ours, load_stock
from xnnlower import runtime
from xnnlower.backend.tuning import cache

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["float_cnn", "dynamic_attention", "int8_cnn", "int4_linear", "half_mlp", "tuned_cnn"])
@pytest.mark.parametrize("load", [load_stock, load_ours])
def test_pte(name, load):
    arrays = np.load(STORED / f"{name}.npz")
    results = load((STORED / f"{name}.pte").read_bytes())(torch.from_numpy(arrays["input"]))
    assert_matches(results, torch.from_numpy(arrays["eager"]), arrays["tolerance"].item())


def test_source_map():
    assert "0" in {row.module for row in runtime.profile(STORED / "float_cnn.pte", runs=1)}


@pytest.mark.filterwarnings("error")
def test_tuning_cache(monkeypatch):
    monkeypatch.setattr(cache, "machine", lambda: "some CPU")
    known = cache.Cache(STORED / "tuning_v1.json", threads=1)
    assert known.get("FullyConnected [[1, 13, 13, 512], [1000, 512]] [] clamped").keys() == {"direct", "padded outputs"}


@pytest.mark.filterwarnings("error:The tuning cache")
def test_tuning_cache_still_answers_for_its_model(tmp_path, monkeypatch):
    stored = (STORED / "tuned_cnn.json").read_text()
    (section,) = json.loads(stored)["machines"]
    monkeypatch.setattr(cache, "machine", lambda: section.removesuffix(", 1 threads"))
    (tmp_path / "cache.json").write_text(stored)
    model = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.AdaptiveAvgPool2d(1))
    check(model, torch.randn(1, 8, 20, 20), tune=True, tuning_cache=tmp_path / "cache.json")
    known = json.loads((tmp_path / "cache.json").read_text())["machines"][section]
    for layer, timings in json.loads(stored)["machines"][section].items():
        assert timings.items() <= known[layer].items()


def test_module_names_that_scripts_import():
    from xnnlower.tools import stock_runtime
    from xnnlower.tools.timing import time_in_turns

    method, image = stock_runtime.load(STORED / "tuned_cnn.pte"), torch.randn(1, 8, 20, 20)
    assert time_in_turns({"stock": lambda: method(image)}, rounds=1).keys() == {"stock"}
