"""Writes docs/operators.md from the configs: `python -m xnnlower.backend.operators.table > docs/operators.md`."""

import collections

from xnnlower.backend.operators.registry import CONFIGS, Trait

_INTRODUCTION = """\
# Operators

Generated from the op configs by `make docs`. These are the operators that reach the partitioner. Many more lower by
decomposing into them, such as `stack`, `pixel_shuffle`, `rms_norm`, `std`, `masked_fill`, LSTMs and
[Fourier transforms](applications.md#sound-and-complex-numbers).

For all of them:

- Tensors are float32 or float16, or bfloat16 with `enable_bf16=True`. Comparisons, logic and data movement also take
  bool. Any operator reads bytes, and casts, `mean` and `sum` read int32. Other integers need
  [bounds](applications.md#integers-and-masks).
- No tensor is empty, and no size depends on the data. A tensor that enters or leaves a delegate has at most 6 axes.
- Any operator whose inputs are all constant is computed at export, whether or not it is listed.
- With several dynamic axes in one tensor, an operator that has to split or merge one of them is declined.

Of PyTorch's 4,394 float32 OpInfo samples for these operators, 4,027 (91.6%) are fully delegated: every sample of 123
OpInfo entries, lowered with `runtime="1.4.1"` by `python -m tests.differential.opinfo` on torch 2.14. Max pooling has
two thirds of the samples, and the mean over the entries is 77%. Most of those that stay outside have an empty tensor or
are a lone view. Without `runtime`, the third that returns indices widens them outside.

"Half" marks what runs in float16 in a float16 model. The rest runs in float32 inside the delegate.

| Operators | Half | Constraints |
| --- | --- | --- |
"""


def markdown() -> str:
    rows: dict[tuple[bool, str], dict[str, None]] = collections.defaultdict(dict)
    for target, config in CONFIGS.items():
        requirements = [constraint.requirement for constraint in config.constraints]
        constraints = "; ".join(filter(None, [*requirements, config.limits]))
        if target.namespace != "xnnlower":
            rows[bool(config.traits & Trait.NATIVE_HALF), constraints][f"`{target._opname}`"] = None
    lines = sorted((", ".join(sorted(names)), "yes" * half, text) for (half, text), names in rows.items())
    return _INTRODUCTION + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    print(markdown(), end="")
