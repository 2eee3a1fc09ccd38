import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, numpy, xnnlower.runtime
assert "torch" not in sys.modules and "installed" in xnnlower.runtime.__file__
import torch
from executorch.exir import to_edge_transform_and_lower
model, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
edge = to_edge_transform_and_lower(torch.export.export(model, (x,)), partitioner=[xnnlower.XnnpackPartitioner()])
(y,) = xnnlower.runtime.load(edge.to_executorch().buffer)(x.numpy())
numpy.testing.assert_allclose(y, model(x).detach(), atol=1e-5)
"""


def test_installed_package_lowers_and_runs_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        target,
        source,
    ]
    subprocess.run(install, check=True)
    shutil.rmtree(source)
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)})
    assert result.returncode == 0
