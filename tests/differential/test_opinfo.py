"""PyTorch's own samples for the operators that we claim: each is delegated and right, or declined for a known reason.

A spread of each operator's samples runs by default, and `--all-samples` runs up to 200.
"""

import pytest

from tests.differential.opinfo import NAMES, batches, edge_of, new_partitioner, refusals_of, samples_of
from tests.lowering import assert_matches, load_ours, load_stock, summarize

SAMPLES = 4
# The only reasons for which a sample may be declined.
EXCUSES = {
    **dict.fromkeys(["clone", "reshape", "squeeze", "unsqueeze"], ("would only pass the tensor through",)),
    **dict.fromkeys(["narrow", "repeat", "split_with_sizes"], ("a tensor is empty",)),
    **dict.fromkeys(["softmax", "log_softmax"], ("torch.float64",)),
    **dict.fromkeys(["argmax", "argmin", "max", "min"], ("own kernel is faster",)),
    "nn.functional.grid_sample": ("it is not bilinear", "no node for this operator"),  # Some samples are volumes.
    "round": ("no node for this operator",),  # With decimals.
    "unfold": ("a tensor is empty",),
    "div": ("floor division",),
    "pow": ("no node for this operator",),  # Its samples all have tensor exponents.
}


def check_samples(samples, excuses):
    edge, model, inputs = edge_of(samples)
    refusals = refusals_of(samples, edge)
    assert [reason for each in refusals for reason in each if not any(text in reason for text in excuses)] == []
    delegated = [sample for sample, reasons in zip(samples, refusals, strict=True) if not reasons]
    if len(delegated) < len(samples):
        return delegated and check_samples(delegated, ())
    lowered = summarize(edge.to_backend(new_partitioner()))
    assert not lowered.outside
    for run in (load_stock(lowered.pte), load_ours(lowered.pte)):
        assert_matches(run(*inputs), model(*inputs), 2e-5)


@pytest.mark.filterwarnings("ignore:xnnlower delegated nothing")
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, request):
    samples = [sample for sample in samples_of(name) if sample.may_be_delegated]
    assert samples
    limit = 200 if request.config.getoption("--all-samples") else SAMPLES
    samples = samples[:: -(-len(samples) // limit)]
    for batch in batches(samples):
        check_samples(batch, EXCUSES.get(name, ()))
