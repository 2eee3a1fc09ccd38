"""Fits a decoder's logits to its tokenizer, from whose whole range the runner samples."""

from collections.abc import Sequence

import torch
from torch import fx

from xnnlower.hub.decoders.files import LanguageModel
from xnnlower.quantization.graph.stored import add_buffer

_NEVER_SAMPLED = -1e30


def fit_vocabulary(module: fx.GraphModule, form: LanguageModel, rows: int, usable: Sequence[int]) -> None:
    """Give a logit for every token, of which only the `usable` can win. The model itself has `rows` of them."""
    graph = module.graph
    if len(usable) < form.vocabulary:
        penalties = torch.full((form.vocabulary,), _NEVER_SAMPLED).index_fill(0, torch.tensor(usable), 0)
        output = graph.output_node()
        with graph.inserting_before(output):
            arguments = output.args[0], add_buffer(module, "penalties", penalties)
            output.args = (graph.call_function(_penalized, arguments),)
    if rows < form.vocabulary:
        tokens, first_position = graph.find_nodes(op="placeholder")
        with graph.inserting_before(first_position.next):
            known = graph.call_function(all_below, (tokens, rows))
        tokens.replace_all_uses_with(known, lambda reader: reader is not known)
    module.recompile()


# The functions below are traced into the file.


def all_below(row: torch.Tensor, limit: int) -> torch.Tensor:
    """The row itself. Otherwise this kernel returns an error, where a quantized lookup would abort the app."""
    return row.index_select(0, row.amax(1) // limit)


def _penalized(logits: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(logits, (0, len(penalties) - logits.shape[-1])) + penalties
