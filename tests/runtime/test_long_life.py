"""Memory stays flat, and threads get right results."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.runtime import programs
from tests.runtime.graph_cases import Case
from xnnlower.runtime import load
from xnnlower.runtime.executor import Executor
from xnnlower.serialization.graph import Op

MEGABYTE = 1 << 20
needs_proc = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads its memory use from /proc")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(action, count):
    """How far memory grows over `count` actions, after a warm-up."""
    for number in range(count // 10):
        action(number)
    gc.collect()
    before = resident_bytes()
    for number in range(count):
        action(number)
    return resident_bytes() - before


@needs_proc
def test_load_run_and_release_cycles():
    exported = programs.classifier()
    inputs = exported.inputs

    def cycle(number):
        model = load(exported.pte, threads=2 if number % 25 == 0 else 1)
        model(*inputs)
        if number % 2:  # The others are only dropped.
            model.close()

    threads = len(os.listdir("/proc/self/task"))
    assert growth(cycle, 1000) < MEGABYTE
    assert len(os.listdir("/proc/self/task")) <= threads


@needs_proc
def test_runs_at_changing_sizes():
    image = np.ones((4, 3, 24, 6), np.float32)
    with load(programs.dynamic_image().pte, threads=1) as model:
        assert growth(lambda number: model(image[: 1 + number % 4, :, : 1 + number % 23]), 10_000) < MEGABYTE


@needs_proc
def test_only_packed_weights_stay_in_memory():
    case = Case()
    size = 64 * MEGABYTE  # Large enough for the allocator to hand it back to the system.
    x = case.input(np.ones((1, 4096), np.float32))
    weights = case.constant(np.ones((4096, 4096), np.float32))
    case.output(case.node(Op.FullyConnected, [x, weights], 4096 * x.array))
    before = resident_bytes()
    with Executor(case.graph, case.named_data) as executor:
        assert resident_bytes() - before < 1.2 * size
        case.assert_matches(executor.run(case.inputs))
    assert resident_bytes() - before < 0.2 * size


@pytest.mark.parametrize("shared", [True, False], ids=["one model", "a model each"])
def test_threads_get_their_own_results(shared):
    exported = programs.dynamic_image()
    random = np.random.default_rng(0)
    images = [random.standard_normal((1 + worker, 3, 20 - worker, 6), np.float32) for worker in range(4)]
    common = load(exported.pte, threads=2)

    def work(image):
        model = common if shared else load(exported.pte, threads=1)
        return [model(image) for _ in range(100)]

    with common, ThreadPoolExecutor(len(images)) as pool:
        for image, results in zip(images, pool.map(work, images), strict=True):
            exported.assert_matches(results[0], [image])
            assert all(np.array_equal(result, results[0]) for result in results)


def test_closing_while_another_thread_runs():
    exported = programs.classifier()
    model = load(exported.pte, threads=2)
    started = threading.Event()

    def work():
        while True:
            model(*exported.inputs)
            started.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        future.add_done_callback(lambda _: started.set())
        started.wait()
        model.close()
        with pytest.raises(ValueError, match="closed"):
            future.result()
