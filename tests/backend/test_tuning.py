import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.lowering import Model, check, export, lower, quantized
from xnnlower.backend.passes.choose.candidates import CANDIDATES, Arithmetic, Candidate
from xnnlower.backend.tuning import measuring
from xnnlower.serialization.graph import Op

# Winograd F(4, 3) rounds about ten times as much as a direct convolution.
TOLERANCE = 2e-5


def layers():
    convolutions = [
        nn.Conv2d(32, 24, 3, padding=1),
        nn.Conv2d(32, 16, 3, bias=False),
        nn.Conv2d(32, 24, (1, 3), padding=(1, 2)),
        nn.Conv2d(32, 24, (5, 3), (2, 3), (2, 0)),
        nn.Conv2d(32, 24, 3, 1, 3, 2),
        nn.Conv2d(32, 200, 1, 2),
        nn.Conv2d(32, 40, 1),
        nn.Sequential(nn.Conv2d(32, 3, 1), nn.Conv2d(3, 32, 7, 2, 3)),
    ]
    stems = [nn.Conv2d(3, 96, 3, 2, 1), nn.Conv2d(3, 64, (5, 2), (3, 1), (4, 0), (2, 3)), nn.Conv2d(3, 32, 7, 2, 3)]
    return Model(
        lambda m, x: [*(layer(x).relu() for layer in m.layers), *(stem(x[:, :3].tanh()) for stem in m.stems)],
        layers=nn.ModuleList(convolutions),
        stems=nn.ModuleList(stems),
    )


def image(batch=2):
    return torch.randn(batch, 32, 13, 18)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "new folder" / "tuning.json"


def favour(monkeypatch, name):
    """Stands in for the clock, which no test may depend on."""
    monkeypatch.setattr(measuring, "measure", lambda built, *_: {each: 1.0 if each == name else 9.0 for each in built})


@pytest.mark.parametrize("name", CANDIDATES)
def test_every_candidate_matches_eager(name, monkeypatch, cache):
    favour(monkeypatch, name)
    monkeypatch.setattr(measuring.Tuner, "thrift", measuring.Tuner.thrift._replace(most_growth=10))
    model, dynamic = layers(), [{0: torch.export.Dim("batch", max=3)}]
    others = [(image(1),), (image(3),)]
    if CANDIDATES[name].follows_sizes:
        model, dynamic = nn.Conv2d(32, 24, 3, padding=1), [{2: torch.export.Dim("height", min=3, max=40)}]
        others = [(torch.randn(2, 32, height, 18),) for height in (3, 40)]
    options = {"dynamic": dynamic, "others": others, "tolerance": TOLERANCE}
    tuned = check(model, image(), tune=True, tuning_cache=cache, **options)
    assert tuned.ops != lower(export(model, [image()], dynamic), target="armv9.2").ops


def layer_types(lowered):
    return lowered.datatypes("FullyConnected") | lowered.datatypes("Conv2d")


def stem_and_body():
    return nn.Sequential(nn.Conv2d(3, 24, 5, 2, 2), nn.Tanh(), nn.Conv2d(24, 16, 3, padding=1)).eval(), torch.randn(
        1, 3, 36, 40
    )


@pytest.mark.parametrize("name", [name for name, each in CANDIDATES.items() if Arithmetic.HALF in each.arithmetic])
def test_float16_candidates(name, monkeypatch, cache):
    favour(monkeypatch, name)
    model, x = stem_and_body()
    lowered = check(model.half(), x.half(), tune=True, tuning_cache=cache, tolerance=1e-2)
    assert lowered.whole_convolutions < 2
    assert "FP16" in layer_types(lowered)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", [name for name, each in CANDIDATES.items() if Arithmetic.INTEGER in each.arithmetic])
def test_int8_candidates(name, dynamic, monkeypatch, cache):
    favour(monkeypatch, name)
    model, x = stem_and_body()
    lowered = check(quantized(model, [x], dynamic=dynamic), x, tune=True, tuning_cache=cache, tolerance=3e-2)
    assert lowered.whole_convolutions < 2
    assert layer_types(lowered) == {"QDINT8" if dynamic else "QINT8"}


@pytest.mark.parametrize("kind", ["FP16", "QINT8"])
def test_narrow_layers_are_timed_in_their_own_type(kind, cache):
    model, x = stem_and_body()
    model, x = (model.half(), x.half()) if kind == "FP16" else (quantized(model, [x]), x)
    check(model, x, tune=True, tuning_cache=cache, tolerance=3e-2)
    (layers,) = json.loads(cache.read_text())["machines"].values()
    assert all(name.endswith(f"{kind} {kind}") and "one product" in timings for name, timings in layers.items())


def test_file_growth_is_limited(monkeypatch, cache):
    favour(monkeypatch, "winograd 4")
    program = export(nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(8))), [image()])
    plain, tuned = lower(program), lower(program, tune=True, tuning_cache=cache)
    assert 0 < tuned.ops["Conv2d"] < 8
    assert len(tuned.pte) < 2.3 * len(plain.pte)


def test_a_candidate_that_is_barely_ahead_is_not_taken(monkeypatch, cache):
    monkeypatch.setattr(measuring, "measure", lambda *_: {"direct": 1.0, "one product": 0.97})
    assert lower(export(nn.Conv2d(32, 32, 3), [image()]), tune=True, tuning_cache=cache).ops["Conv2d"] == 1


def test_an_unsound_candidate_is_dropped(monkeypatch, cache):
    wrong = Candidate(Op.Conv2d, lambda layer: layer.but(inputs=layer.inputs[:2]))
    monkeypatch.setitem(CANDIDATES, "without bias", wrong)
    check(nn.Conv2d(32, 32, 3), image(), tune=True, tuning_cache=cache, tolerance=TOLERANCE)
    assert "one product" in cache.read_text()
    assert "without bias" not in cache.read_text()


def test_second_export_measures_nothing_and_gives_the_same_bytes(monkeypatch, cache):
    program = export(layers(), [image()])
    first = lower(program, tune=True, tuning_cache=cache)
    monkeypatch.setattr(measuring, "measure", lambda *_: pytest.fail("measured again"))
    assert lower(program, tune=True, tuning_cache=cache).pte == first.pte
    with pytest.raises(pytest.fail.Exception):
        lower(program, tune=True, tuning_cache=cache, threads=2)


@pytest.mark.parametrize(
    "content",
    [b'{"version": 1, "mach', b"[]", b"\xff\x00", b'{"version": 1, "machines": {"a": {"b": {"direct": "x"}}}}'],
)
def test_damaged_cache_is_reported_and_rebuilt(content, monkeypatch, tmp_path):
    favour(monkeypatch, "direct")
    cache = tmp_path / "tuning.json"
    cache.write_bytes(content)
    with pytest.warns(UserWarning, match="damaged"):
        lower(export(nn.Conv2d(32, 32, 3), [image()]), tune=True, tuning_cache=cache)
    assert len(json.loads(cache.read_text())["machines"]) == 1


def test_newer_cache_is_left_alone(monkeypatch, tmp_path):
    favour(monkeypatch, "direct")
    cache = tmp_path / "tuning.json"
    cache.write_text('{"version": 2}')
    with pytest.warns(UserWarning, match="newer"):
        lower(export(nn.Conv2d(32, 32, 3), [image()]), tune=True, tuning_cache=cache)
    assert cache.read_text() == '{"version": 2}'


def test_progress_goes_to_the_caller_alone(monkeypatch, cache, capfd):
    favour(monkeypatch, "direct")
    steps = []
    lower(export(nn.Conv2d(32, 32, 3), [image()]), tune=True, tuning_cache=cache, progress=steps.append)
    assert [step.split()[:2] for step in steps] == [["Tuning", "Conv2d"]]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("name", "softmaxes"), [("direct", 2), ("small blocks", 8), ("large blocks", 1)])
def test_attention_blocks(name, softmaxes, monkeypatch, cache):
    favour(monkeypatch, name)
    inputs = torch.randn(3, 1, 4, 512, 4).unbind()
    lowered = check(F.scaled_dot_product_attention, *(x.clone() for x in inputs), tune=True, tuning_cache=cache)
    assert lowered.ops["Softmax"] == softmaxes


def test_attention_and_shuffles_are_timed(cache):
    weight = torch.randn(32, 32, 1, 1)

    def model(x, image):
        shuffled = F.channel_shuffle(F.conv2d(image, weight), 2)
        return F.scaled_dot_product_attention(x, x, x, x[0, 0, :, :1].T), F.max_pool2d(shuffled, 2)

    check(model, torch.randn(1, 2, 256, 4), torch.randn(1, 32, 5, 5), tune=True, tuning_cache=cache)
    (layers,) = json.loads(cache.read_text())["machines"].values()
    assert set().union(*layers.values()) == {"direct", "small blocks", "large blocks", "through rows"}
