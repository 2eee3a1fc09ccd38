"""What an app does around a task's file: from a frame, a waveform or a text to the answer. Imports no torch."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xnnlower.hub.tasks.forms import DECODER, ENCODER, Form, Medium, Task
from xnnlower.hub.tasks.inputs import Given, within
from xnnlower.judging import answers
from xnnlower.judging.answers import Answer

# Runs a method, by its name, on arrays.
Call = Callable[..., Sequence[np.ndarray]]

THRESHOLD = 0.5
SHOWN_LABELS = 5
OUTSIDE = "O"  # The label of a token that is part of no entity.
_PAUSE = 0.2  # In seconds.


@dataclasses.dataclass
class App:
    form: Form
    call: Call
    tokenizer: Any  # The `tokenizers` library's, for text and speech.
    threshold: float = THRESHOLD
    notes: list[str] = dataclasses.field(default_factory=list)

    def answer(self, given: Given) -> Answer:
        form, pieces = self.form, self.pieces(given)
        if form.max_new_tokens:
            texts = (self.words(self.call(ENCODER, *arguments)[0]).text for arguments in pieces)
            return answers.Words(" ".join(filter(None, texts)))
        results = [self.call("forward", *arguments) for arguments in pieces]
        if form.task is Task.TOKEN_CLASSIFICATION:
            return self._entities(given, [scores for (scores,) in results])
        if form.task is Task.DETECTION:
            scores, labels, boxes = results[0]
            to_photograph = np.divide(given.shape[1::-1], pieces[0][0].shape[1::-1])
            return self.read([scores, labels, boxes * np.tile(to_photograph, 2)])
        return self.read(results[0])

    def pieces(self, given: Given) -> list[list[np.ndarray]]:
        """The first method's arguments. There are several sets for an input that is too long for one call."""
        medium = self.form.task.medium
        if medium is Medium.PHOTOGRAPH:
            return [[self._fitted(given)]]
        if medium is Medium.RECORDING:
            shortest = self.form.min_shape[1]
            return [[np.pad(x, (0, max(shortest - len(x), 0)))[None, :, None]] for x in self.stretches(given)]
        count = 2 if self.form.takes_token_types else 1
        return [[np.array([row], np.int64) for row in (x.ids, x.type_ids)[:count]] for x in self._encodings(given)]

    def read(self, results: Sequence[np.ndarray]) -> Answer:
        """The answer in the results of one call. With no text at hand, an entity's place is counted in tokens."""
        first, labels = results[0], self.form.labels
        match self.form.task:
            case Task.IMAGE_CLASSIFICATION | Task.TEXT_CLASSIFICATION:
                best = np.argsort(-first, kind="stable")[:SHOWN_LABELS]
                return answers.Classes([answers.Label(labels[n], float(first[n])) for n in best])
            case Task.DETECTION:
                best = np.argsort(-first, kind="stable")[: np.sum(first > self.threshold)]
                _, classes, boxes = results
                return answers.Boxes(
                    [answers.Box(labels[classes[n]], float(first[n]), boxes[n].tolist()) for n in best]
                )
            case Task.SEGMENTATION:
                return answers.Segments.of(first, labels)
            case Task.DEPTH:
                return answers.Depth.of(first)
            case Task.TOKEN_CLASSIFICATION:
                return _grouped("", [(n, n + 1) for n in range(len(first))], first, labels)
            case Task.EMBEDDING:
                return answers.Embedding(first.tolist())
            case Task.RERANKING:
                return answers.Relevance(float(first[0]))
        return self.words(first)

    def steps(self, encoded: np.ndarray) -> Iterator[tuple[list[np.ndarray], int]]:
        """The decoder's arguments and its likeliest token, until that is an end token."""
        token = 0  # At position 0, the file takes its own first token.
        for position in range(self.form.max_new_tokens or 0):
            arguments = [np.array([[token]], np.int64), encoded, np.array([position], np.int64)]
            token = int(self.call(DECODER, *arguments)[0].argmax())
            yield arguments, token
            if token in self.form.eos_ids:
                return

    def words(self, encoded: np.ndarray) -> answers.Words:
        tokens = [token for _, token in self.steps(encoded)]
        if len(tokens) == self.form.max_new_tokens:
            self.notes.append(f"The answer was cut off at the file's limit of {len(tokens)} tokens.")
        return answers.Words(self.tokenizer.decode(tokens).strip())

    def stretches(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        """Each is cut at the quietest moment of its last third, so that no word is split."""
        longest, pause = self.form.max_shape[1], int(_PAUSE * (self.form.sample_rate or 0))
        while len(samples) > longest:
            start = 2 * longest // 3
            energy = np.cumsum(np.square(samples[start:longest], dtype=np.float64))
            end = start + 1 + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
            yield samples[:end]
            samples = samples[end:]
        yield samples

    def _fitted(self, frame: np.ndarray) -> np.ndarray:
        form = self.form
        if not form.suits(frame.shape):
            height, width = frame.shape[:2]
            self.notes.append(
                "The file was made for frames of other proportions, so it answers a little differently from the "
                f"original model. `export --frame {width}x{height}` makes one for these."
            )
        return within(frame, form.min_shape[:2], form.max_shape[:2])

    def _encodings(self, given: Given) -> list[Any]:
        first = self.tokenizer.encode(*given if isinstance(given, tuple) else [(self.form.prompt or "") + given])
        if self.form.task is Task.TOKEN_CLASSIFICATION:
            return [first, *first.overflowing]
        if first.overflowing:
            self.notes.append(f"Read only the first {len(first)} tokens of a longer text.")
        return [first]

    def _entities(self, text: str, scores: Sequence[np.ndarray]) -> answers.Entities:
        encodings = self._encodings(text)
        is_text = np.concatenate([each.special_tokens_mask for each in encodings]) == 0
        spans = itertools.compress((span for each in encodings for span in each.offsets), is_text)
        return _grouped(text, list(spans), np.concatenate(scores)[is_text], self.form.labels)


def _grouped(
    text: str, spans: Sequence[tuple[int, int]], scores: np.ndarray, labels: Sequence[str]
) -> answers.Entities:
    """Neighbours of one kind are one entity, unless a label that starts with B- parts them."""
    groups: list[tuple[str, list[int]]] = []
    for number, label in enumerate(labels[best] for best in scores.argmax(1)):
        kind = label[2:] if label.startswith(("B-", "I-")) else label
        if not groups or groups[-1][0] != kind or label.startswith("B-"):
            groups.append((kind, []))
        groups[-1][1].append(number)
    entities = []
    for kind, members in groups:
        start, end = spans[members[0]][0], spans[members[-1]][1]
        if kind != OUTSIDE:
            entities.append(answers.Entity(kind, float(scores[members].max(1).mean()), text[start:end], start, end))
    return answers.Entities(entities)
