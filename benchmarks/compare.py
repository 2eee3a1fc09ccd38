"""Stock ExecuTorch, xnnlower, tuned xnnlower and ONNX Runtime, taking turns on the same models. Linux only.

python -m benchmarks.compare [--models resnet18 ...] [--output FOLDER]
"""

import argparse
import contextlib
import functools
import json
import tempfile
import time
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

from benchmarks import models, report
from xnnlower import XnnpackPartitioner
from xnnlower.runtime.accuracy import relative_error
from xnnlower.runtime.timing import medians_in_turns
from xnnlower.serialization.pte import read_pte
from xnnlower.support.child import Child

THREADS = (1, 2)


def write_pte(program: torch.export.ExportedProgram, partitioner: object, path: Path) -> tuple[Path, float]:
    start = time.perf_counter()
    config = EdgeCompileConfig(_check_ir_validity=False)
    data = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config).to_executorch().buffer
    seconds = time.perf_counter() - start
    path.write_bytes(data)
    return path, seconds


def write_onnx(program: torch.export.ExportedProgram, path: Path) -> tuple[Path, float]:
    start = time.perf_counter()
    torch.onnx.export(program, f=path, external_data=False, verbose=False)
    return path, time.perf_counter() - start


@torch.no_grad()
def measure(name: str, folder: Path) -> list[dict]:
    model, inputs = models.build(name)
    expected, program = model(*inputs).numpy(), torch.export.export(model, inputs)
    stock = write_pte(program, StockPartitioner(), folder / "stock.pte")
    ours = write_pte(program, XnnpackPartitioner(), folder / "xnnlower.pte")
    onnx = write_onnx(program, folder / "model.onnx")
    rows = []
    for threads in THREADS:
        tuner = XnnpackPartitioner(tune=True, threads=threads, tuning_cache=folder / "tuning.json")
        entrants = {
            "stock": ("executorch", *stock),
            "xnnlower": ("executorch", *ours),
            "tuned": ("executorch", *write_pte(program, tuner, folder / "tuned.pte")),
            "onnxruntime": ("onnxruntime", *onnx),
        }
        if not read_pte(ours[0]).methods["forward"].operators:
            entrants["own runtime"] = ("xnnlower", *ours)
        with contextlib.ExitStack() as stack:
            workers = {label: stack.enter_context(Child("benchmarks.worker:Worker")) for label in entrants}
            arrays = [x.numpy() for x in inputs]
            loads = {label: workers[label].call("load", *entrants[label][:2], arrays, threads) for label in entrants}
            timers = {label: functools.partial(worker.call, "seconds") for label, worker in workers.items()}
            latencies = medians_in_turns(timers, rounds=5, warmup=0)
        for label, (load_ms, peak_mb, output) in loads.items():
            assert relative_error(output, expected) < 1e-3, f"{label} is wrong on {name}"
            _, path, lower_s = entrants[label]
            figures = {"load_ms": load_ms, "peak_mb": peak_mb, "file_mb": path.stat().st_size / 2**20}
            rows.append(
                {
                    "model": name,
                    "threads": threads,
                    "entrant": label,
                    "ms": latencies[label],
                    **figures,
                    "lower_s": lower_s,
                }
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="for the chart and the figures")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(name, Path(folder))
        (arguments.output / "figures.json").write_text(json.dumps(rows, indent=1))
    print(report.tables(rows))
    report.chart(rows, arguments.output / "speed.svg")


if __name__ == "__main__":
    main()
