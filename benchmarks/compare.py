"""Stock ExecuTorch, xnnlower, ONNX Runtime, OpenVINO and LiteRT side by side, and counts on emulated Arm. Linux only.

python -m benchmarks.compare [--steps lower arm time] [--models resnet18 ...] [--without xnnlower] [--output FOLDER]

`lower` and `arm` can share the machine. `time` needs it alone. Files and figures stay in the
folder, and the report covers all that it holds. Delete a file to have it made again.
"""

import argparse
import contextlib
import functools
import json
import os
from pathlib import Path

import numpy as np
import torch

from benchmarks import models, report
from benchmarks.files import Files
from xnnlower.runtime.accuracy import relative_error
from xnnlower.runtime.timing import medians_in_turns
from xnnlower.stock.emulator import CPUS, emulator
from xnnlower.stock.footprint import load_peaks
from xnnlower.support.child import Child
from xnnlower.support.errors import one_line

# Entrant -> its engine, and the kind of its file.
ENTRANTS = {
    **{name: ("executorch", name) for name in ("stock", "xnnlower", "host")},
    **{name: (name, "onnx") for name in ("onnxruntime", "openvino")},
    "litert": ("ai_edge_litert.interpreter", "tflite"),
}
_TOLERANCE = 1e-3


def lower(files: Files, entrants: dict) -> list[dict]:
    rows = []
    files.arrays()
    for kind in dict.fromkeys(kind for _, kind in entrants.values()):
        path, seconds = files.get(kind)
        rows.append({"entrant": kind, "lower_s": seconds, "file_mb": path.stat().st_size / 2**20})
        if path.suffix == ".pte":
            rows[-1] |= {f"{loader}_mb": peak / 2**20 for loader, peak in load_peaks(path).items()}
    return rows


def arm(files: Files, entrants: dict) -> list[dict]:
    (inputs, expected), runner = files.arrays(), emulator(CPUS["armv8.2"])
    rows = []
    for kind in report.ARM_ENTRANTS:
        arrays = [x.astype(np.float16) if kind == "stock half" and x.dtype == np.float32 else x for x in inputs]
        try:
            outcome = runner.calls(files.get(kind)[0], [arrays, arrays])
        except Exception as error:
            rows.append({"entrant": kind, "failure": one_line(error)})
            continue
        error = relative_error(outcome.results[1][0].astype(np.float32), expected)
        rows.append({"entrant": kind, "millions": outcome.instructions[1] / 1e6, "error": error})
    return rows


def time(files: Files, entrants: dict) -> list[dict]:
    inputs, expected = files.arrays()
    paths, rows = {name: files.get(kind)[0] for name, (_, kind) in entrants.items()}, []
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(Child("benchmarks.worker:Worker", engine))
                for name, (engine, _) in entrants.items()
            }
            for worker in workers.values():
                worker.call("is_ready")  # No import runs beside a load that is timed.
            loads = {name: worker.call("load", paths[name], inputs, threads) for name, worker in workers.items()}
            timers = {name: functools.partial(worker.call, "seconds") for name, worker in workers.items()}
            latencies = medians_in_turns(timers, rounds=5, warmup=0)
        for name, (load_ms, peak_mb, output) in loads.items():
            assert relative_error(output, expected) < _TOLERANCE, f"{name} is wrong on {files.name}"
            rows.append(
                {"entrant": name, "threads": threads, "ms": latencies[name], "load_ms": load_ms, "peak_mb": peak_mb}
            )
    return rows


STEPS = {"lower": lower, "arm": arm, "time": time}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=list(STEPS))
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--without", nargs="+", choices=["xnnlower", "host"], default=[])
    arguments = parser.parse_args()
    entrants = {name: each for name, each in ENTRANTS.items() if name not in arguments.without}
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name in arguments.models:
        files = Files(name, arguments.output)
        for step in arguments.steps:
            print(f"{name}: {step}", flush=True)
            (files.folder / f"{step}.figures").write_text(json.dumps(STEPS[step](files, entrants), indent=1))
    figures = {
        step: {
            name: json.loads(path.read_text())
            for name in models.MODELS
            if (path := arguments.output / name / f"{step}.figures").exists()
        }
        for step in STEPS
    }
    print(report.tables(**figures))


if __name__ == "__main__":
    main()
