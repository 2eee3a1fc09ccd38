"""Speech to text by CTC, in the speech runner's two methods. The second reads out one letter at each call."""

from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrize

from xnnlower.hub.tasks import references, vocabularies
from xnnlower.hub.tasks.forms import DECODER, ENCODER, Form, Task
from xnnlower.hub.tasks.hearing import features_of
from xnnlower.hub.tasks.sources import Source, Wishes
from xnnlower.hub.tasks.wrapped import Method, Wrapped, varying_axes
from xnnlower.support.errors import failing_as


class _Encoder(nn.Module):
    def __init__(self, preparation: nn.Module, model: Any) -> None:
        super().__init__()
        self.preparation, self.model = preparation, model

    def forward(self, waveform: torch.Tensor) -> torch.Tensor:
        return self.model(self.preparation(waveform)).logits


class _Letters(nn.Module):
    def __init__(self, blank: int, end: int) -> None:
        super().__init__()
        self.blank, self.end = blank, end

    def forward(self, token: torch.Tensor, encoded: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        """Logits that allow only the letter at this position, once repeats and blanks are gone."""
        best = encoded[0].argmax(1)
        previous = best.index_select(0, (torch.arange(best.shape[0]) - 1).clamp(min=0))
        is_new = ((best != previous) | (torch.arange(best.shape[0]) == 0)) & (best != self.blank)
        is_wanted = is_new & (is_new.long().cumsum(0) == position + 1)
        letter = torch.where(is_wanted, best, self.end).amin(0, keepdim=True)
        return torch.where(torch.arange(self.end + 1) == letter, 0.0, -torch.inf)[None, None]


def wrap(task: Task, auto_class: Any, source: Source, wishes: Wishes) -> Wrapped:
    (preparation, least, most), own = features_of(source), source.tokenizer
    if not hasattr(own, "word_delimiter_token"):
        raise source.refusal(f"its {type(own).__name__} is no tokenizer of letters")
    letters = [_shown(own, number) for number in range(source.config.vocab_size)]
    model = source.load(auto_class, unused="masked_spec_embed")
    for module in filter(parametrize.is_parametrized, list(model.modules())):
        for name in list(module.parametrizations):
            parametrize.remove_parametrizations(module, name)
    encoder = _Encoder(preparation, model.requires_grad_(False))
    with failing_as(f"{source.name} does not say how many frames it makes of a recording"):
        frames = int(model._get_feat_extract_output_lengths(most[1]))
    rate = source.feature_extractor.sampling_rate
    form = Form(task, least, most, letters, sample_rate=rate, eos_ids=[len(letters)], max_new_tokens=frames + 1)
    methods = {
        ENCODER: Method(encoder, (varying_axes(form),)),
        DECODER: Method(_Letters(own.pad_token_id, len(letters)), (None, {1: Dim.DYNAMIC(max=frames)}, None)),
    }
    return Wrapped(form, model, methods, references.transcript(model, source, {}), vocabularies.of_letters(letters))


def _shown(tokenizer: Any, number: int) -> str:
    letter = tokenizer.convert_ids_to_tokens(number)
    if letter == tokenizer.word_delimiter_token:
        return " "
    return letter.lower() if getattr(tokenizer, "do_lower_case", False) else letter
