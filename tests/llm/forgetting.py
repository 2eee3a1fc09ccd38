"""What a model gives when it keeps its first tokens and forgets the oldest of the rest, by transformers and a mask."""

import torch

from xnnlower.hub.decoders.key_cache import kept_tokens


def visible(length, context, window):
    """Which tokens each one sees."""
    sees = torch.ones(length, length, dtype=torch.bool).tril()
    in_window = sees.triu(1 - window) if window else sees
    if 0 < window <= context:
        return in_window
    remembered = sees.triu(1 - (context - kept_tokens(context)))
    remembered[:, : kept_tokens(context)] = True
    return in_window & remembered


def logits_after(model, tokens, ends, context):
    def mask(window):
        return torch.where(visible(len(tokens), context, window), 0.0, -torch.inf)[None, None]

    window = getattr(model.config, "sliding_window", None) or 0
    kinds = set(getattr(model.config, "layer_types", None) or ())
    masks = dict.fromkeys(kinds) | {"full_attention": mask(0), "sliding_attention": mask(window)}
    given = masks if kinds else mask(window)
    return model(tokens[None], attention_mask=given, use_cache=False).logits[0, [end - 1 for end in ends]]
