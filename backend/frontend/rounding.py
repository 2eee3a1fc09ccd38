"""Where a float16 model's values are rounded, and which of its operators may compute in float16.

Visitors compute in float32, and a result is rounded by a pair of Convert nodes. No rule looks through such a pair, so
every reader sees the same value, and float32 arithmetic is never folded into a float16 layer. Only within a chain of
float16 operators is it left out, so that they can be fused.
"""

import torch
from torch import fx

from xnnlower.backend.facts import facts_of
from xnnlower.backend.operators.registry import Trait, has_trait, uses_first_result_only
from xnnlower.backend.reading.calls import arguments_of, is_item, tensors_of
from xnnlower.backend.reading.constants import Constants

# With one of these, an operator has a step in the middle that could overflow.
_FACTORS = ("alpha", "beta", "scale", "input_scale")
_CHAINED = Trait.NATIVE_HALF | Trait.MOVES | Trait.FOLDS_IN_HALF


def computes_in_half(node: fx.Node, constants: Constants) -> bool:
    if not has_trait(node, Trait.NATIVE_HALF) or not all(
        _is_half(x) or x in constants for x in [node, *node.all_input_nodes]
    ):
        return False
    # Eager computes in float32 and rounds once. Only for a layer is that too slow to copy.
    if facts_of(node).exact and not has_trait(node, Trait.WEIGHTED):
        return False
    if has_trait(node, Trait.INDEX_RESULT) and not uses_first_result_only(node):
        return False
    return all(arguments_of(node).get(name, 1) == 1 for name in _FACTORS)


def is_rounded(node: fx.Node) -> bool:
    """Whether to round the first result of a node to its type."""
    dtype = tensors_of(node)[0].dtype
    if dtype not in (torch.float16, torch.bfloat16) or has_trait(node, Trait.QUANTIZATION):
        return False
    if facts_of(node).exact or dtype == torch.bfloat16:
        return facts_of(node).exact
    readers = [reader for user in node.users for reader in (user.users if is_item(user) else [user])]
    return len(readers) != 1 or not all(has_trait(x, _CHAINED) and _is_half(x) for x in (node, *readers))


def _is_half(node: fx.Node) -> bool:
    return all(tensor.dtype == torch.float16 for tensor in tensors_of(node)[:1])
