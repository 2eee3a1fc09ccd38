"""How xnnlower's own share of lowering grows with the depth of a model.

python -m benchmarks.scaling
"""

import gc
import time
import tracemalloc

import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn

from xnnlower import XnnpackPartitioner
from xnnlower.backend.preprocess import XnnlowerBackend

DEPTHS = (4, 40)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attention, self.output = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attention(self.norm(x)).chunk(3, -1)
        return x + self.output(nn.functional.gelu((query @ key.mT / 8).softmax(-1) @ value))


def our_share(depth: int) -> tuple[float, float]:
    """Seconds and megabytes of Python objects, for choosing what to preserve, partitioning and compiling."""
    program = torch.export.export(nn.Sequential(*(Block() for _ in range(depth))).eval(), (torch.randn(1, 16, 64),))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).exported_program()
    delegate, edge = lowered.graph_module.lowered_module_0.original_module, to_edge(program).exported_program()

    def work() -> float:
        start, partitioner = time.process_time(), XnnpackPartitioner()
        partitioner.ops_to_not_decompose(program)
        partitioner.partition(edge)
        XnnlowerBackend.preprocess(delegate, [])
        return time.process_time() - start

    # Collections would otherwise walk all of torch, which is no work of ours.
    gc.freeze()
    seconds = min(work() for _ in range(5))
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 2**20


if __name__ == "__main__":
    torch.set_num_threads(1)
    shallow, deep = map(our_share, DEPTHS)
    for depth, (seconds, megabytes) in zip(DEPTHS, (shallow, deep), strict=True):
        print(f"{depth} blocks: {seconds:.2f} s, {megabytes:.1f} MB")
    print(f"Growth: time {deep[0] / shallow[0]:.1f}x, memory {deep[1] / shallow[1]:.1f}x")
