"""`--quantize auto` beside the stock partitioner and XNNPACKQuantizer: size, speed and accuracy on unseen inputs.

python -m benchmarks.quantization [MODEL...] [--target host]

Files are kept in --folder, so delete one to have it made again. Whisper's speech needs espeak-ng.
"""

import argparse
import contextlib
import functools
import json
import time
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner as StockPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.quantization_tasks import TASKS
from xnnlower import tools
from xnnlower.backend.target import TARGET_NAMES
from xnnlower.pipeline.building import to_bytes, to_edge
from xnnlower.quantization.measuring.accuracy import output_accuracy
from xnnlower.runtime.timing import medians_in_turns
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import one_line

KINDS = "stock float32", "stock static", "stock dynamic", "xnnlower float32", "xnnlower auto"
HEADINGS = "Model", "File", "MB", "ms", "Speed", "SQNR, dB", "Worst", "Worst cosine", "Top-1", "Made in, s"
CLASSIFIERS = "resnet18", "vit_base"
ROUNDS = 7


def stock_quantized(task, is_dynamic):
    config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    quantizer = XNNPACKQuantizer().set_global(config)
    # It makes a float tensor of every scalar, which breaks the index arithmetic of Hugging Face's models.
    quantizer.transform_for_annotation = lambda module: module
    prepared = prepare_pt2e(task.program().module(check_guards=False), quantizer)
    for sample in task.calibration[: 1 if is_dynamic else None]:
        prepared(*map(torch.from_numpy, sample))
    example = tuple(map(torch.from_numpy, task.calibration[0]))
    return torch.export.export(convert_pt2e(prepared), example, dynamic_shapes=task.dynamic_shapes)


def make(task, kind, path, target):
    if kind == "xnnlower float32":
        tools.lower(task.program(), path, target=target, check=False)
    elif kind == "xnnlower auto":
        pages = {"save_plan": path.with_suffix(".plan.json"), "html": path.with_suffix(".html")}
        options = {"quantize": "auto", "calibration": task.calibration, "progress": functools.partial(print, " ")}
        tools.lower(task.program(), path, target=target, **options, **pages)
    else:
        program = task.program() if kind == "stock float32" else stock_quantized(task, kind == "stock dynamic")
        path.write_bytes(to_bytes(to_edge(program, StockPartitioner())))


@torch.no_grad()
def record_of(name, task, kind, path, target):
    """What making the file took, and its accuracy. Or else why there is none."""
    record = path.with_suffix(".json")
    if not (path.exists() and record.exists()):
        print(f"Making {path}", flush=True)
        start = time.perf_counter()
        try:
            make(task(), kind, path, target)
            seconds = time.perf_counter() - start
            with StockProcess() as process:
                results = process.run_in_order(path, [("forward", sample) for sample in task().test])
        except Exception as error:
            return {"failure": one_line(error)}
        expected = [[task().model(*map(torch.from_numpy, sample)).numpy()] for sample in task().test]
        accuracy = output_accuracy("forward", 0, results, expected, name in CLASSIFIERS)
        record.write_text(json.dumps({"seconds": seconds, **vars(accuracy)}))
    return json.loads(record.read_text())


def milliseconds(paths, samples):
    """Each file's mean over the samples, of its median times. The files take turns, each in a process of its own."""
    totals = dict.fromkeys(paths, 0.0)
    with contextlib.ExitStack() as stack:
        processes = {kind: stack.enter_context(StockProcess()) for kind in paths}
        for sample in samples:
            for kind, process in processes.items():
                process.run(paths[kind], sample)
            timers = {kind: process.time_again for kind, process in processes.items()}
            for kind, median in medians_in_turns(timers, rounds=ROUNDS, warmup=1).items():
                totals[kind] += median / len(samples)
    return totals


def rows(name, folder, target):
    task = functools.cache(TASKS[name])
    paths = {kind: folder / f"{name} {kind}{f' for {target}' * kind.startswith('xnnlower')}.pte" for kind in KINDS}
    records = {kind: record_of(name, task, kind, path, target) for kind, path in paths.items()}
    # Where sizes vary, every tenth input by length stands for all.
    samples = sorted(task().test, key=lambda sample: sample[0].size)
    samples = samples[5::10] if task().dynamic_shapes else samples[:1]
    times = milliseconds({kind: paths[kind] for kind in KINDS if "failure" not in records[kind]}, samples)
    for kind, record in records.items():
        if "failure" in record:
            yield name, kind, f"fails: {record['failure']}"
            continue
        speed = [
            f"{paths[kind].stat().st_size / 1e6:.1f}",
            f"{times[kind]:.1f}",
            f"{times[KINDS[0]] / times[kind]:.2f}x",
        ]
        accuracy = [f"{record['sqnr']:.1f}", f"{record['worst_sqnr']:.1f}", f"{record['worst_cosine']:.4f}"]
        top1 = "" if record["top1"] is None else f"{record['top1']:.0%}"
        yield name, kind, *speed, *accuracy, top1, f"{record['seconds']:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--target", choices=TARGET_NAMES, default="host")
    parser.add_argument("--folder", type=Path, default=Path("build/quantization"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    table = [row for name in arguments.models for row in rows(name, arguments.folder, arguments.target)]
    for row in (HEADINGS, ["---"] * len(HEADINGS), *table):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
