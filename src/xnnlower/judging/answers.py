"""What a task answers, and how far two answers agree by that task's own measure. Imports no torch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

_TIE = 0.01  # Labels whose scores are this close may change places.
_SURE = 0.75  # A box with a lower score may come and go with a level of one pixel.
_OVERLAP = 0.8
_DEPTH_STEP = 0.05  # Of the largest depth.


class Match(NamedTuple):
    same: float
    of: float
    error: float  # In scores, or relative to the answer's own size.


@dataclasses.dataclass(frozen=True)
class Agreement:
    inputs: int
    measure: str  # What `share` is a share of.
    share: float
    error: float  # That of the worst input.

    @staticmethod
    def of(answers: Sequence[Answer], expected: Sequence[Any]) -> Agreement:
        matches = [answer.match(other) for answer, other in zip(answers, expected, strict=True)]
        same, total, errors = np.array(matches, float).T
        share = same.sum() / total.sum() if total.sum() else 1.0
        return Agreement(len(answers), answers[0].measure, float(share), float(errors.max()))

    def __str__(self) -> str:
        return f"{self.share:.2%} {self.measure}, and an error of {self.error:.2g} at most"


@dataclasses.dataclass(frozen=True)
class Label:
    label: str
    score: float


@dataclasses.dataclass(frozen=True)
class Classes:
    measure: ClassVar[str] = "of the labels"
    labels: list[Label]  # The best first.

    def match(self, other: Classes) -> Match:
        best = (x.label for x in other.labels if x.score >= other.labels[0].score - _TIE)
        error = max(abs(a.score - b.score) for a, b in zip(self.labels, other.labels, strict=False))
        return Match(self.labels[0].label in best, 1, error / max(abs(other.labels[0].score), 1))


@dataclasses.dataclass(frozen=True)
class Box(Label):
    corners: list[float]  # Left, top, right and bottom, in the photograph's pixels.

    def overlap(self, other: Box) -> float:
        """Intersection over union, or 0 for another label."""
        both = np.array([self.corners, other.corners])
        shared = (both[:, 2:].min(0) - both[:, :2].max(0)).clip(0).prod()
        union = (both[:, 2:] - both[:, :2]).prod(1).sum() - shared
        return 0.0 if self.label != other.label else float(shared / union) if union > 0 else 1.0


@dataclasses.dataclass(frozen=True)
class Boxes:
    measure: ClassVar[str] = "of the boxes"
    boxes: list[Box]

    def match(self, other: Boxes) -> Match:
        overlaps = [
            max(map(box.overlap, candidates.boxes), default=0.0)
            for own, candidates in ((self, other), (other, self))
            for box in own.boxes
            if box.score > _SURE
        ]
        error = 1 - float(np.median(overlaps)) if overlaps else 0.0
        return Match(sum(each >= _OVERLAP for each in overlaps), len(overlaps), error)


@dataclasses.dataclass(frozen=True)
class Segments:
    measure: ClassVar[str] = "of the pixels"
    segments: list[Label]  # Each score is a share of the picture. The largest first.
    classes: np.ndarray = dataclasses.field(repr=False)  # Indices into the labels. The map covers the photograph.

    @staticmethod
    def of(classes: np.ndarray, labels: Sequence[str]) -> Segments:
        shares = np.bincount(classes.ravel()) / classes.size
        order = np.argsort(-shares, kind="stable")
        return Segments([Label(labels[n], float(shares[n])) for n in order if shares[n]], classes)

    def match(self, other: Segments) -> Match:
        same = float(np.mean(self.classes == sampled(other.classes, self.classes.shape)))
        return Match(same, 1, 1 - same)


@dataclasses.dataclass(frozen=True)
class Depth:
    measure: ClassVar[str] = "of the pixels"
    least: float
    median: float
    most: float
    depths: np.ndarray = dataclasses.field(repr=False)  # In the model's own unit. The map covers the photograph.

    @staticmethod
    def of(depths: np.ndarray) -> Depth:
        return Depth(float(depths.min()), float(np.median(depths)), float(depths.max()), depths)

    def match(self, other: Depth) -> Match:
        errors = np.abs(self.depths - sampled(other.depths, self.depths.shape)) / (np.abs(other.depths).max() or 1)
        return Match(float(np.mean(errors <= _DEPTH_STEP)), 1, float(errors.mean()))


@dataclasses.dataclass(frozen=True)
class Entity(Label):
    text: str
    start: int  # In characters.
    end: int


@dataclasses.dataclass(frozen=True)
class Entities:
    measure: ClassVar[str] = "of the entities"
    entities: list[Entity]

    def match(self, other: Entities) -> Match:
        own, others = ({(x.label, x.start, x.end): x.score for x in each.entities} for each in (self, other))
        error = max((abs(own.get(key, 0) - others.get(key, 0)) for key in own | others), default=0.0)
        return Match(len(own.keys() & others.keys()), len(own | others), error)


@dataclasses.dataclass(frozen=True)
class Embedding:
    measure: ClassVar[str] = "by cosine"
    embedding: list[float]

    def cosine(self, other: Embedding) -> float:
        norms = np.linalg.norm(self.embedding) * np.linalg.norm(other.embedding)
        return float(np.dot(self.embedding, other.embedding) / (norms or 1))

    def match(self, other: Embedding) -> Match:
        distance = np.linalg.norm(np.subtract(self.embedding, other.embedding))
        return Match(self.cosine(other), 1, float(distance / (np.linalg.norm(other.embedding) or 1)))


@dataclasses.dataclass(frozen=True)
class Relevance:
    measure: ClassVar[str] = "by score"
    score: float

    def match(self, other: Relevance) -> Match:
        error = abs(self.score - other.score)
        return Match(1 - error, 1, error)


@dataclasses.dataclass(frozen=True)
class Words:
    measure: ClassVar[str] = "of the words"
    text: str

    def match(self, other: Words) -> Match:
        own, others = self.text.split(), other.text.split()
        edits, count = edit_distance(own, others), max(len(own), len(others))
        return Match(count - edits, count, edits / max(count, 1))


Answer = Classes | Boxes | Segments | Depth | Entities | Embedding | Relevance | Words


def sampled(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The map at another size, by the nearest pixel."""
    rows, columns = ((np.arange(new) * 2 + 1) * old // (2 * new) for old, new in zip(values.shape, shape, strict=True))
    return values[rows[:, None], columns]


def edit_distance(words: Sequence[str], others: Sequence[str]) -> int:
    """The fewest words to insert, drop or replace."""
    row = list(range(len(others) + 1))
    for number, word in enumerate(words, 1):
        above, row = row, [number]
        for other, (diagonal, upper) in zip(others, itertools.pairwise(above), strict=True):
            row.append(min(diagonal + (word != other), upper + 1, row[-1] + 1))
    return row[-1]
