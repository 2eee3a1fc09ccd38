"""Memory and time on large frames: whole, with default options, and limited to a third of the memory.

python -m benchmarks.frames [--threads 2]
"""

import argparse
import contextlib
import functools
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torchvision
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from xnnlower import XnnpackPartitioner
from xnnlower.backend.passes.kernels import bands
from xnnlower.runtime.accuracy import relative_error
from xnnlower.runtime.timing import medians_in_turns
from xnnlower.serialization.memory import memory_of
from xnnlower.serialization.pte import read_pte
from xnnlower.support.child import Child

FRAME = (1, 3, 1080, 1920)


class ClassMap(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

    def forward(self, frame):
        return self.model(frame)["out"].argmax(1).to(torch.uint8)


def espcn():
    layers = nn.Conv2d(3, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()
    return nn.Sequential(*layers, nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2))


def lowered(program, **options) -> bytes:
    partitioner = XnnpackPartitioner(target="host", **options)
    return to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    torch.manual_seed(0)
    for name, build in {"ESPCN": espcn, "LR-ASPP": ClassMap}.items():
        frame = torch.rand(FRAME)
        program = torch.export.export(build().eval(), (frame,))
        with mock.patch.object(bands, "in_bands", lambda outputs, *_: list(outputs)):
            files = {"whole": lowered(program)}
        whole = memory_of(read_pte(files["whole"]))
        limit = (whole.weights + whole.activations / 3) / 1e6
        files |= {"default": lowered(program), f"max_memory={limit:.0f}": lowered(program, max_memory=limit)}
        with contextlib.ExitStack() as stack:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            workers = {kind: stack.enter_context(Child("benchmarks.worker:Worker", "executorch")) for kind in files}
            loads = {}
            for kind, pte in files.items():
                (path / kind).write_bytes(pte)
                loads[kind] = workers[kind].call("load", path / kind, [frame.numpy()], threads)
            timers = {kind: functools.partial(worker.call, "seconds") for kind, worker in workers.items()}
            times = medians_in_turns(timers, rounds=5, warmup=0)
        for kind, (_, peak, output) in loads.items():
            assert relative_error(output, loads["whole"][2]) < 1e-4
            reported, share = memory_of(read_pte(files[kind])).activations / 1e6, times[kind] / times["whole"]
            print(f"{name}, {kind}: {reported:.0f} MB reported, {peak:.0f} MiB measured, {share:.2f} of the time")


if __name__ == "__main__":
    main()
