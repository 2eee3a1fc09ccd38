"""Speech to text and text to text, by an encoder and a decoder."""

from typing import Any

import torch
from torch import nn
from torch.export import Dim

from xnnlower.hub.tasks import references, rules, stepping, vocabularies
from xnnlower.hub.tasks.forms import DECODER, ENCODER, Form, Task
from xnnlower.hub.tasks.hearing import features_of
from xnnlower.hub.tasks.sources import Source, Wishes
from xnnlower.hub.tasks.wrapped import Method, Wrapped, varying_axes
from xnnlower.support.errors import ToolError, failing_as

_DEFAULT_TOKENS = 256
_UNSET_LENGTH = 20  # What old configurations have when nobody chose a length.


def wrap(task: Task, auto_class: Any, source: Source, wishes: Wishes) -> Wrapped:
    if task is Task.SPEECH:
        preparation, least, most = features_of(source)
        tokenizer, rate = vocabularies.for_speech(source), source.feature_extractor.sampling_rate
        example = torch.randn(1, min(rate, most[1] // 2), 1, generator=torch.Generator().manual_seed(0)) / 10
    else:
        preparation, least, most = nn.Identity(), [1, 1], [1, vocabularies.longest_text(source, wishes.max_length)]
        tokenizer, rate = vocabularies.for_text(source, most[1]), None
        example = torch.tensor([tokenizer.encode("Is it far?").ids[: most[1] // 2]])
    model = source.load(auto_class)
    generation = model.generation_config
    start = next((x for x in (generation.decoder_start_token_id, generation.bos_token_id) if x is not None), None)
    if start is None or not rules.end_tokens(generation):
        raise source.refusal("its generation_config.json names no token to start with, or none to end with")
    prompt, positions = rules.prompt_of(generation, wishes.language), _positions(source, generation, wishes)
    decoding = rules.Rules(generation, prompt.choices, model.get_output_embeddings().out_features, positions)
    try:
        with failing_as("it does not run with transformers' cache"):
            # Only a window of a fixed length gives as many positions for any input.
            states = (model.get_encoder()(preparation(x))[0] for x in (example, example.new_ones(most)))
            fewest, longest = (each.shape[1] for each in states)
            parts = stepping.split(model, preparation, decoding, example, start, positions, fewest == longest)
    except ToolError as error:
        raise source.refusal(str(error)) from error
    form = Form(task, least, most, sample_rate=rate, eos_ids=rules.end_tokens(generation), max_new_tokens=positions)
    sizes = (varying_axes(form),), (None, None if fewest == longest else {2: Dim.DYNAMIC(max=longest)}, None)
    methods = dict(zip((ENCODER, DECODER), map(Method, parts, sizes), strict=True))
    options = rules.IGNORED | prompt.options
    options |= {"max_new_tokens": positions - 1 - len(prompt.choices), "forced_eos_token_id": None}
    if task is Task.SPEECH:
        reference = references.transcript(model, source, options)
    else:
        reference = references.rewriting(form, model, source.tokenizer, options)
    ignored = [name for name, off in rules.IGNORED.items() if getattr(generation, name, None) not in (None, off)]
    note = f"The file takes the likeliest token at each step, without the model's {', '.join(ignored)}."
    return Wrapped(form, model, methods, reference, tokenizer, [note] if ignored else [])


def _positions(source: Source, generation: Any, wishes: Wishes) -> int:
    names = "max_target_positions", "max_position_embeddings"
    limit = next(filter(None, (getattr(source.config, name, None) for name in names)), None)
    if wishes.max_new_tokens is None:
        own = generation.max_length if (generation.max_length or 0) > _UNSET_LENGTH else None
        return int(min(filter(None, (own, limit, _DEFAULT_TOKENS))))
    if limit and wishes.max_new_tokens > limit:
        raise ToolError(f"{source.name} has {limit} positions, so it can't write {wishes.max_new_tokens} tokens")
    return wishes.max_new_tokens
