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


def test_checkout_without_symbolic_links_installs_and_runs_elsewhere(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    for link in [path for path in source.rglob("*") if path.is_symlink()]:
        destination = os.readlink(link)
        link.unlink()
        link.write_text(destination)  # As git does on Windows.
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
    assert (target / "xnnlower/stock/runner.cpp").exists() and (target / "xnnlower/tools/profile.html").exists()
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)})
    assert result.returncode == 0
