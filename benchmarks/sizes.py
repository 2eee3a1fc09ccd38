"""Models whose sizes vary, beside ONNX Runtime: latency on one thread, and the share of it outside delegates.

python -m benchmarks.sizes [--models vits ...] [--output FOLDER]

Files stay in the folder. Delete one to have it made again.
"""

import argparse
import functools
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch.utils import _pytree as pytree

from benchmarks.applications import share_outside
from benchmarks.report import table
from benchmarks.size_models import CASES
from xnnlower import XnnpackPartitioner
from xnnlower.pipeline.building import to_bytes, to_edge
from xnnlower.runtime.accuracy import relative_error
from xnnlower.runtime.timing import time_in_turns
from xnnlower.stock import runtime as stock_runtime


def prepare(name: str, folder: Path) -> None:
    if all((folder / file).exists() for file in ("model.pte", "model.onnx", "samples")):
        return
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model, dynamic_shapes, samples = CASES[name]()
    results = {label: (_arrays(inputs), _arrays(model(*inputs))) for label, inputs in samples.items()}
    (folder / "samples").write_bytes(pickle.dumps(results))
    program = torch.export.export(model, next(iter(samples.values())), dynamic_shapes=dynamic_shapes)
    if not (folder / "model.pte").exists():
        (folder / "model.pte").write_bytes(to_bytes(to_edge(program, XnnpackPartitioner(target="host"))))
    if not (folder / "model.onnx").exists():
        torch.onnx.export(program, f=folder / "model.onnx", external_data=False, verbose=False)


def _arrays(tensors) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in pytree.tree_leaves(tensors)]


def _error(results: list[np.ndarray], expected: list[np.ndarray]) -> str:
    pairs = list(zip(results, expected, strict=True))
    if any(result.shape != wanted.shape for result, wanted in pairs):
        return "another shape"
    return f"{max(relative_error(*pair) for pair in pairs):.0e}"


def measure(folder: Path) -> dict[str, list[str]]:
    options, path, rows = onnxruntime.SessionOptions(), folder / "model.pte", {}
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    stock_runtime.set_threads(1)
    method = stock_runtime.load(path)
    for label, (inputs, expected) in pickle.loads((folder / "samples").read_bytes()).items():
        feed = {given.name: array for given, array in zip(session.get_inputs(), inputs, strict=True)}
        runners = {
            "ours": functools.partial(method, *map(torch.from_numpy, inputs)),
            "peer": functools.partial(session.run, None, feed),
        }
        errors = _error(_arrays(runners["ours"]()), expected), _error(runners["peer"](), expected)
        ours, theirs = time_in_turns(runners, rounds=7, warmup=1).values()
        outside = share_outside(path, [("forward", inputs, 1, expected)])
        rows[label] = [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x", outside, " and ".join(errors)]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/sizes"))
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in arguments.models:
        prepare(name, arguments.output / name)
    lines = [
        [f"{name}, {label}", *cells]
        for name in arguments.models
        for label, cells in measure(arguments.output / name).items()
    ]
    print(table(["Model", "xnnlower, ms", "ONNX Runtime, ms", "Speed", "Time", "Errors"], lines))


if __name__ == "__main__":
    main()
