"""What a model gives when it keeps its first tokens and forgets the oldest of the rest, by transformers and a mask."""

import torch

from xnnlower.hub.decoders.caching import kept_tokens


def visible(ends, context, chunk, window):
    """Which tokens each one sees, when they are fed in pieces that stop at `ends`."""
    sees, held, kept = torch.zeros(ends[-1], ends[-1], dtype=torch.bool), [], kept_tokens(context)
    is_whole = window and window < context + chunk
    for start, end in zip([0, *ends], ends, strict=False):
        for token in range(start, end):
            sees[token, max(token - window + 1, 0) if is_whole else start : token + 1] = True
            sees[token, [] if is_whole else held] = True
        for token in range(start, end):
            held.append(token)
            if len(held) > context:
                begins_lap = (token - context) % (context - kept_tokens(context)) == 0
                if window and begins_lap and token + context - kept > window - chunk:
                    kept = 0
                del held[kept]
    assert not window or not sees.tril(-window).any()
    return sees


def logits_after(model, tokens, ends, context, chunk):
    def mask(window):
        return torch.where(visible(ends, context, chunk, window), 0.0, -torch.inf)[None, None]

    window = getattr(model.config, "sliding_window", None) or 0
    masks = {"full_attention": mask(0), "sliding_attention": mask(window)}
    given = masks if getattr(model.config, "layer_types", None) else mask(window)
    return model(tokens[None], attention_mask=given, use_cache=False).logits[0, [end - 1 for end in ends]]
