"""One file in a process of its own, so that its memory and its threads are apart from the others'."""

import multiprocessing
import time
from pathlib import Path

import torch

from xnnlower import runtime
from xnnlower.stock import runtime as stock_runtime

_BURST_SECONDS = 0.1
_SLOW_IMPORTS = [
    __name__,
    "benchmarks.models",
    "benchmarks.report",
    "executorch.backends.xnnpack.partition.xnnpack_partitioner",
    "onnxruntime",
]


class Worker:
    def __init__(self, engine: str, path: Path, inputs: tuple[torch.Tensor, ...], threads: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self._pipe, theirs = context.Pipe()
        arrays = [x.numpy() for x in inputs]
        self._process = context.Process(target=_serve, args=(theirs, engine, path, arrays, threads), daemon=True)
        self._process.start()
        theirs.close()
        self.load_ms, self.peak_mb, self.output = self._pipe.recv()

    def seconds(self) -> float:
        self._pipe.send(None)
        return self._pipe.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _loaded(engine: str, path: Path, arrays: list, threads: int):
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
        return lambda: session.run(None, feed)[0]
    if engine == "xnnlower":
        model = runtime.load(path, threads=threads)
        return lambda: model(*arrays)[0]
    method, tensors = stock_runtime.load(path), [torch.from_numpy(array) for array in arrays]
    return lambda: method(*tensors)[0].numpy()


def _megabytes(field: str) -> float:
    lines = dict(
        line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("Vm")
    )
    return int(lines[field].split()[0]) / 1024


def _serve(pipe, engine: str, path: Path, arrays: list, threads: int) -> None:
    if engine == "executorch":
        stock_runtime.set_threads(threads)
    before, start = _megabytes("VmRSS"), time.perf_counter()
    run = _loaded(engine, path, arrays, threads)
    load_ms = 1e3 * (time.perf_counter() - start)
    # Resets the high-water mark, so that it is inference's and not loading's.
    Path("/proc/self/clear_refs").write_text("5")
    run()
    output = run()
    pipe.send((load_ms, _megabytes("VmHWM") - before, output))
    while True:
        pipe.recv()
        run()
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _BURST_SECONDS:
            run()
            count += 1
        # Idle workers spin for a while, and would take a core from the next in turn.
        time.sleep(0.05)
        pipe.send(elapsed / count)
