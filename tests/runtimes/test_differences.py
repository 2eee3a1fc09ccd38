"""Each way in which an older ExecuTorch differs, on the wheels of those releases."""

import functools
import platform
import shutil

import pytest
import torch
from packaging.version import Version
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tests.lowering import Model, export, lower
from tests.runtimes.replaying import eager_calls, replay
from tests.runtimes.wheels import RELEASES, runner_of
from xnnlower import tools
from xnnlower.serialization.pte import read_pte
from xnnlower.serialization.requirements import requirements_of
from xnnlower.stock import runtime as stock_runtime
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import RuntimeFailure
from xnnlower.stock.runner import Runner

ROWS = ({0: Dim("rows", min=1, max=16)},)
BATCH_AND_ROWS = ({0: Dim("batch", min=1, max=4), 1: Dim("rows", min=1, max=16)},)


def growing(function, **parts):
    """Exported at 6 rows, and called first with 1."""
    model = Model(function, b=torch.rand(8) + 1, **parts)
    return model, [(torch.rand(rows, 8) + 1,) for rows in (6, 1, 4, 6, 12, 1, 3)], ROWS


def trading(function):
    """Two dynamic axes, of which one grows as the other shrinks."""
    samples = [(torch.rand(batch, rows, 8) + 1,) for batch, rows in ((3, 8), (1, 6), (2, 3), (3, 1), (1, 3), (2, 2))]
    return Model(function), samples, BATCH_AND_ROWS


def fixed(model, *shape, dtype=torch.float32):
    model = model if isinstance(model, nn.Module) else Model(model)
    return model, [(torch.randn(shape, dtype=dtype),) for _ in range(2)], None


def half(*layers, shape=(1, 8, 9, 9)):
    return fixed(nn.Sequential(*layers).half(), *shape, dtype=torch.float16)


CASES = {
    "constant after a shared operand": lambda: growing(lambda m, x: (x + m.b.exp()).tanh() * x),
    "constant first": lambda: growing(lambda m, x: (m.b - m.linear(x)).tanh(), linear=nn.Linear(8, 8)),
    "constant numerator": lambda: growing(lambda m, x: (m.b / x.exp()).tanh()),
    "constant in a clamped sum": lambda: growing(lambda m, x: (x + m.b).clamp(2.5, 3.5)),
    "several constants": lambda: growing(lambda m, x: [(x - m.b).tanh() + (m.b.sqrt() / x).tanh(), x.exp()]),
    "mean of the rows": lambda: growing(lambda m, x: (x - x.mean(0, keepdim=True)).tanh()),
    "norms": lambda: growing(lambda m, x: m.layer(x) + m.rms(x), layer=nn.LayerNorm(8), rms=nn.RMSNorm(8)),
    "first of the batch": lambda: trading(lambda x: (x[:1].exp() * x).tanh()),
    "both operands broadcast": lambda: trading(lambda x: (x[:1].exp() - x[:, :1].sqrt()).tanh()),
    "half convolutions": lambda: half(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 1), nn.Conv2d(4, 4, 1, 2)),
    "half depthwise": lambda: half(nn.Conv2d(8, 8, 3, groups=8)),
    "half long sums": lambda: half(nn.Conv2d(8, 8, 15, padding=7, groups=2), nn.ConvTranspose2d(8, 4, 3)),
    "half linear": lambda: half(nn.Linear(9, 4), nn.GELU(), nn.LayerNorm(4)),
    "half filter of a float depthwise": lambda: fixed(
        Model(
            lambda m, x: functional.conv2d(x, m.w.float(), m.b, groups=8),
            w=torch.randn(8, 1, 3, 3).half(),
            b=torch.randn(8),
        ),
        1,
        8,
        9,
        9,
    ),
    "rotation": lambda: fixed(lambda x: [(x * scale).sin() + (x * scale).cos() for scale in (1, 64, 2**17)], 64, 64),
    "input and repeat among the outputs": lambda: trading(lambda x: [x.clone(), x.exp(), x.exp()]),
    "transposed convolution narrower than its stride": lambda: fixed(nn.ConvTranspose2d(4, 4, 5, 4, 2), 1, 4, 1, 1),
    "clamps after a padded convolution": lambda: fixed(
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Hardtanh(0.1, 2), nn.Hardtanh(0.2, 0.5)), 1, 4, 6, 6
    ),
}


@functools.cache
def lowered(name, **options):
    model, samples, dynamic = CASES[name]()
    result = lower(export(model.eval(), samples[0], dynamic), **options)
    assert not result.outside
    return result.pte, eager_calls(model, samples[1:], 1e-2 if "half" in name else 1e-5)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", CASES)
def test_default_file_is_right_wherever_it_loads(name, release):
    pte, calls = lowered(name)
    needed = requirements_of(read_pte(pte)).runtime
    assert needed == ("1.1" if name in ("rotation", "input and repeat among the outputs") else "1.0")
    if Version(release) >= Version(needed):
        replay(runner_of(release), pte, calls)
    else:
        with pytest.raises(RuntimeFailure, match="does not load"):
            replay(runner_of(release), pte, calls)


@pytest.mark.parametrize("name", [name for name in CASES if "half" in name])
def test_float16_on_an_old_runtime_and_a_cpu_without_it(name):
    if platform.machine() != "x86_64" or not (qemu := shutil.which("qemu-x86_64")):
        pytest.skip("needs qemu-user on x86-64")
    *environment, program = runner_of("1.4.1").command
    runner = Runner([*environment, qemu, "-cpu", "Nehalem", program])
    replay(runner, *lowered(name, runtime="1.4.1"))
    pte, calls = lowered(name)
    if requirements_of(read_pte(pte)).runtime_without_float16 == "1.5":
        with pytest.raises(RuntimeFailure):
            replay(runner, pte, calls)
    else:
        replay(runner, pte, calls)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", CASES)
def test_file_for_the_oldest_runtime_is_right_on_each(name, release, optimize):
    replay(runner_of(release), *lowered(name, runtime="1.0", optimize=optimize))


def test_operators_for_language_models_are_no_missing_kernels(tmp_path):
    stock_runtime.load_llm_kernels()
    model = Model(lambda q: torch.ops.llama.custom_sdpa(q.tanh(), q, q, 0, None, 0.0, True))
    report = tools.lower((model, torch.randn(1, 3, 2, 8)), tmp_path / "out.pte")
    assert report.verification.passed and "kernels_llm" in report.explanation.requirements.ios


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    """A cache of zeros that the file does not store, and weights in a .ptd."""

    def step(m, x):
        m.cache.copy_(torch.cat([m.cache[1:], m.layer(x)]))
        return m.cache.sum(0)

    model, folder = Model(step, layer=nn.Linear(64, 64)).requires_grad_(False), tmp_path_factory.mktemp("state")
    model.register_buffer("cache", torch.zeros(512, 64))
    samples = [(torch.randn(1, 64),) for _ in range(3)]
    report = tools.lower((model.eval(), samples[0]), folder / "m.pte", data=folder / "m.ptd", runtime="1.0")
    assert report.bytes < 8000
    return Bundle.of(folder / "m.pte", [folder / "m.ptd"]), eager_calls(model, samples)


@pytest.mark.parametrize("release", RELEASES)
def test_state_starts_as_zeros_in_memory_that_the_app_brings(stateful, release):
    file, calls = stateful
    outcome = runner_of(release).calls(file, [[x.numpy() for x in sample] for sample, *_ in calls], loader="dirty")
    for (result,), (_, expected, _) in zip(outcome.results, calls, strict=True):
        torch.testing.assert_close(torch.from_numpy(result), expected)
