"""Holds a file's answers against those of transformers."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from xnnlower.hub.decoders.files import TOKENIZER_FILE
from xnnlower.hub.tasks.asking import ask
from xnnlower.hub.tasks.forms import Medium
from xnnlower.hub.tasks.inputs import Given
from xnnlower.hub.tasks.wrapped import Wrapped
from xnnlower.hub.tokenizers import shown_by_runner
from xnnlower.judging import ceilings
from xnnlower.judging.answers import Agreement, Answer
from xnnlower.stock.bundle import Bundle
from xnnlower.stock.process import StockProcess
from xnnlower.support.errors import CheckFailed, failing_as
from xnnlower.support.files import FilePath
from xnnlower.support.report import Report


@dataclasses.dataclass
class TaskCheck:
    """A file that should answer as the original does, and does not, is not written. Any other gets a warning."""

    wrapped: Wrapped
    inputs: Sequence[Given]
    is_rounded: bool  # To float16 or integers.
    output: FilePath
    agreement: Agreement | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    _expected: list[Answer] = dataclasses.field(default_factory=list)

    @torch.no_grad()
    def ask_transformers(self) -> None:
        """Before tracing changes the model."""
        with failing_as("the model fails in transformers' pipeline"):
            self._expected = list(map(self.wrapped.reference, self.inputs))

    def __call__(self, bundle: Bundle, process: StockProcess) -> None:
        form, medium = self.wrapped.form, self.wrapped.form.task.medium
        answers = list(ask(process, bundle, form, self.wrapped.tokenizer, self.inputs, []))
        self.agreement = Agreement.of(answers, self._expected)
        pairs = zip(self.inputs, answers, self._expected, strict=True)
        exact = [pair for given, *pair in pairs if medium is not Medium.PHOTOGRAPH or form.suits(given.shape)]
        if exact and not self.is_rounded:
            close = Agreement.of(*zip(*exact, strict=True))
            ceiling = ceilings.ANSWER_ON_A_FRAME if medium is Medium.PHOTOGRAPH else ceilings.ANSWER
            if not (close.share >= ceilings.LEAST_AGREEMENT and close.error <= ceiling):
                self._fail(f"against transformers' answers it has {close}")
        if not self.agreement.share >= ceilings.LEAST_AGREEMENT:
            advice = "--quantize auto with --min-agreement" if self.is_rounded else "--frame"
            self.warnings.append(f"Against transformers' answers the file has only {self.agreement}. Try {advice}.")
        if medium is Medium.RECORDING:
            self._check_tokenizer(process)

    def _check_tokenizer(self, process: StockProcess) -> None:
        """The speech runner has a tokenizer of its own, which must show every token as ours does."""
        tokenizer = self.wrapped.tokenizer
        tokens = range(tokenizer.get_vocab_size())
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save(str(file := Path(folder, TOKENIZER_FILE)))
            shown = shown_by_runner(file, tokens, process)
        for token, own, expected in zip(tokens, shown, tokenizer.decode_batch([[x] for x in tokens]), strict=True):
            if own != expected:
                self._fail(f"ExecuTorch's speech runner would show token {token} as {own!r}, and not {expected!r}")

    def _fail(self, problem: str) -> None:
        raise CheckFailed(f"{self.output} was not written: {problem}", Report(notes=self.wrapped.notes))
