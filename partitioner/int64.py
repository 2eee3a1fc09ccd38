"""Keeps int64 from crossing a delegate's boundary."""

from collections.abc import Collection, Sequence

import torch
from torch import fx

from xnnlower.backend.errors import Unsupported
from xnnlower.backend.operators.registry import Trait, has_trait
from xnnlower.backend.reading.calls import is_item, item_of, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants

_UNREADABLE = Unsupported("it reads int64 from outside, which no delegate can", "Nothing, unless it is slow.")
_NOT_WORTH_LEAVING = Unsupported("an operator outside reads its int64 result", "Nothing, unless it is slow.")
_MAY_NOT_LEAVE = Unsupported("ExecuTorch 1.1 crashes on a delegate's int64 result", 'Pass runtime="1.4.1" or later.')


def stranded(
    nodes: Sequence[fx.Node], claimed: Collection[fx.Node], constants: Constants, may_leave: bool
) -> dict[fx.Node, Unsupported]:
    """The claimed nodes that would have int64 cross a delegate's boundary, where it can't or where that gains nothing.

    What only prepares indices is left ahead of the delegates, since a lookup would otherwise cut them.
    """
    inside, follows_floats = set(claimed), set()
    refusals: dict[fx.Node, Unsupported] = {}

    def refuse(node: fx.Node, reason: Unsupported) -> None:
        node = item_of(node)[0] if is_item(node) else node
        refusals[node] = reason
        inside.difference_update([node, *filter(is_item, node.users)])

    for node in filter(inside.__contains__, nodes):
        sources = [source for source in node.all_input_nodes if source not in constants]
        if any(_is_int64(source) and source not in inside for source in sources):
            refuse(node, _UNREADABLE)
        elif any(x in follows_floats or (tensors_of(x) and tensors_of(x)[0].is_floating_point()) for x in sources):
            follows_floats.add(node)
    for node in filter(inside.__contains__, reversed(nodes)):
        if not _is_int64(node) or has_trait(node, Trait.QUANTIZATION) or inside.issuperset(node.users):
            continue
        if not (may_leave and node in follows_floats):
            refuse(node, _MAY_NOT_LEAVE if node in follows_floats else _NOT_WORTH_LEAVING)
    return refusals


def _is_int64(node: fx.Node) -> bool:
    return isinstance(value := value_of(node), torch.Tensor) and value.dtype == torch.int64
