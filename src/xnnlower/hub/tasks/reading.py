"""Classification of texts and of tokens, embeddings and reranking, from tokens of any length."""

from typing import Any

import torch
from torch import nn

from xnnlower.hub.tasks import references, vocabularies
from xnnlower.hub.tasks.forms import Form, Task
from xnnlower.hub.tasks.pooling import pooling_of
from xnnlower.hub.tasks.scores import scores_of
from xnnlower.hub.tasks.sources import Source, Wishes
from xnnlower.hub.tasks.wrapped import Function, Method, Wrapped, varying_axes


class _OnTokens(nn.Module):
    def __init__(self, model: Any, decoding: nn.Module) -> None:
        super().__init__()
        self.model, self.decoding = model, decoding

    def forward(self, tokens: torch.Tensor, token_types: torch.Tensor | None = None) -> torch.Tensor:
        types = {} if token_types is None else {"token_type_ids": token_types}
        return self.decoding(self.model(input_ids=tokens, **types)[0][0])


def wrap_classifier(task: Task, auto_class: Any, source: Source, wishes: Wishes) -> Wrapped:
    config, longest = source.config, vocabularies.longest_text(source, wishes.max_length)
    if task is Task.RERANKING and config.num_labels != 1:
        raise source.refusal(f"a reranker gives one score, and it gives {config.num_labels}")
    model = source.load(auto_class)
    longest = _with_positions(longest, model)
    tokenizer = vocabularies.for_text(source, longest)
    takes_types = task is Task.RERANKING and "token_type_ids" in source.tokenizer.model_input_names
    labels = [] if task is Task.RERANKING else source.labels
    form = Form(task, [1, 1], [1, longest], labels, takes_token_types=takes_types)
    is_by_token = task is Task.TOKEN_CLASSIFICATION
    decoding = Function(lambda logits: logits.softmax(-1) if is_by_token else scores_of(logits, config))
    method = Method(_OnTokens(model, decoding), (varying_axes(form),) * (1 + takes_types))
    return Wrapped(form, model, {"forward": method}, references.on_texts(form, model, source.tokenizer), tokenizer)


def wrap_embedder(task: Task, auto_class: Any, source: Source, wishes: Wishes) -> Wrapped:
    pooling = pooling_of(source)
    longest = vocabularies.longest_text(source, wishes.max_length, pooling.longest)
    model = source.load(auto_class, unused="pooler")
    longest = _with_positions(longest, model)
    tokenizer = vocabularies.for_text(source, longest, pooling.lowers_case)
    form = Form(task, [1, 1], [1, longest], prompt=pooling.prompt, takes_token_types=False)
    method = Method(_OnTokens(model, pooling.module), (varying_axes(form),))
    reference = references.embedding(form, model, source.tokenizer, pooling)
    return Wrapped(form, model, {"forward": method}, reference, tokenizer)


def _with_positions(length: int, model: Any) -> int:
    """A table of positions that has a row for padding counts from the row after it, so it ends that much sooner."""
    tables = (x for name, x in model.named_modules() if "position" in name and isinstance(x, nn.Embedding))
    return min([length, *(x.num_embeddings - x.padding_idx - 1 for x in tables if x.padding_idx is not None)])
