"""Lets a counted size that may be zero lie on any axis.

ExecuTorch fails to export such a tensor unless the size is its first, since it cannot order strides that may be zero.
So it is told that the count is at least 1. It leaves that out of the file, and its runtime takes empty tensors.
"""

from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import tensors_of
from xnnlower.partitioner.counted import MAY_BE_ZERO, Count, counted_symbols, counts_in
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.preserving import calls_in
from xnnlower.partitioner.respelling.bounds import assert_within

DECOMPOSED = ()


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return bool(_inner_counts(program))


def edit(program: ExportedProgram, policy: Policy) -> bool:
    counts = _inner_counts(program)
    for count in counts:
        count.node.meta["custom"] = {**count.node.meta.get("custom", {}), MAY_BE_ZERO: True}
        assert_within(count, 1, int(count.bounds.upper))
    return bool(counts)


def _inner_counts(program: ExportedProgram) -> list[Count]:
    counts = [count for count in counts_in(program) if count.bounds.lower == 0 and count.bounds.upper.is_Integer]
    sizes = (size for node in calls_in(program) if counts for tensor in tensors_of(node) for size in tensor.shape[1:])
    inner = set().union(*map(counted_symbols, sizes))
    return [count for count in counts if count.symbol in inner]
