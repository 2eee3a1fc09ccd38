"""Which tokens a decoder may give at each position. The speech runner takes no prompt, so the file sees to that."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from xnnlower.support.errors import ToolError

# Settings of `generate` that the file does not follow, each with the value that turns it off.
IGNORED = {
    "num_beams": 1,
    "do_sample": False,
    "repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
}


@dataclasses.dataclass(frozen=True)
class Prompt:
    choices: list[list[int]]  # For each position after the start, the tokens that may come.
    options: dict[str, Any]  # What makes `generate` begin in the same way.


def prompt_of(generation: Any, language: str | None) -> Prompt:
    """A speech model that knows several languages picks one itself, unless it is told."""
    forced = dict(getattr(generation, "forced_decoder_ids", None) or ())
    languages = getattr(generation, "lang_to_id", None) if getattr(generation, "is_multilingual", True) else None
    if languages:
        language = language or getattr(generation, "language", None)
        language = language or next((name for name, token in languages.items() if token == forced.get(1)), None)
        tasks = generation.task_to_id
        task = getattr(generation, "task", None)
        task = task or next((name for name, token in tasks.items() if token == forced.get(2)), "transcribe")
        name = language and _language_token(language, languages)
        choices = [[languages[name]] if name else list(languages.values()), [tasks[task]]]
        options = {"language": name, "task": task}
    elif language:
        raise ToolError("the model has no languages to choose from, so leave out --language")
    else:
        choices, options = [[forced[position]] for position in sorted(forced) if forced[position] is not None], {}
    if (untimed := getattr(generation, "no_timestamps_token_id", None)) is not None:
        choices += [] if [untimed] in choices else [[untimed]]
        options["return_timestamps"] = False
    return Prompt(choices, options)


def end_tokens(generation: Any) -> list[int]:
    ends = generation.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


class Rules(nn.Module):
    """Adds -inf to the logits of what may not come. The last position allows only the end, which guards the cache."""

    def __init__(self, generation: Any, prompt: Sequence[Sequence[int]], vocabulary: int, positions: int) -> None:
        super().__init__()
        ends, everything = frozenset(end_tokens(generation)), frozenset(range(vocabulary))
        untimed = getattr(generation, "no_timestamps_token_id", None)
        timestamps = () if untimed is None else range(untimed + 1, vocabulary)
        usual = everything.difference(generation.suppress_tokens or (), timestamps)
        unfinished = usual - ends
        shortest = max((generation.min_length or 0) - 1, len(prompt) + (generation.min_new_tokens or 0))
        allowed = [unfinished if position < shortest else usual for position in range(positions)]
        forced = [*prompt, *([[generation.forced_bos_token_id]] if generation.forced_bos_token_id is not None else [])]
        if len(forced) + 1 >= positions:
            raise ToolError(f"--max-new-tokens must be over {len(forced) + 1}, since the model's prompt counts too")
        allowed[: len(forced)] = map(frozenset, forced)
        allowed[len(forced)] -= frozenset(generation.begin_suppress_tokens or ())
        allowed[-1] = ends
        rows = {tokens: number for number, tokens in enumerate(dict.fromkeys(allowed))}
        penalties = torch.full((len(rows), vocabulary), -torch.inf)
        for tokens, number in rows.items():
            penalties[number, sorted(tokens)] = 0
        self.penalties, self.rows = nn.Buffer(penalties), nn.Buffer(torch.tensor([rows[each] for each in allowed]))
        self.run = generation.no_repeat_ngram_size or 0
        self.history = nn.Buffer(torch.zeros(positions, dtype=torch.int64)) if self.run else None

    def forward(self, logits: torch.Tensor, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        penalties = self.penalties.index_select(0, self.rows.index_select(0, position))
        if self.history is not None:
            # A spare column takes the places where nothing would be repeated.
            spare = penalties.shape[1]
            repeating = self._repeating(self.history.index_copy_(0, position, token[0]), position, spare)
            penalties = nn.functional.pad(penalties, (0, 1)).scatter(1, repeating[None], -torch.inf)[:, :spare]
        return logits + penalties

    def _repeating(self, history: torch.Tensor, position: torch.Tensor, otherwise: int) -> torch.Tensor:
        """For each earlier run of tokens, its last one, if the newest tokens are all its others."""
        count = len(history) - self.run + 1
        is_repeat = torch.arange(count) + (self.run - 1) <= position
        for offset in range(self.run - 1):
            newest = history.index_select(0, (position + (offset + 2 - self.run)).clamp(min=0))
            is_repeat = is_repeat & (history[offset : offset + count] == newest)
        return torch.where(is_repeat, history[self.run - 1 :], otherwise)


def _language_token(language: str, known: Any) -> str:
    """From a name such as German, a code such as de, or the token itself."""
    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
    for name in (f"<|{code}|>", language):
        if name in known:
            return name
    raise ToolError(
        f"the model has no language {language!r}; it has {', '.join(sorted(x.strip('<|>') for x in known))}"
    )
