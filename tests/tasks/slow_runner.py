"""Speech files on ExecuTorch's own runner: make test-speech SPEECH_RUNNER=path/to/whisper_runner."""

import os
import subprocess

import pytest
import torch

from tests.tasks import tiny
from xnnlower import tools
from xnnlower.hub.tasks import inputs
from xnnlower.hub.tasks.forms import Medium

_REPORT = "PyTorchObserver"  # Starts the runner's statistics, which follow the text.


class AsAndroidGivesIt(torch.nn.Module):
    """The program insists on a second file that prepares the samples. AsrModule, without one, gives them so."""

    def forward(self, samples):
        return samples.view(1, -1, 1).clone()


@pytest.fixture(scope="module")
def transcribe(tmp_path_factory):
    runner = os.path.abspath(os.environ.get("SPEECH_RUNNER", ""))
    assert os.path.isfile(runner), "build ExecuTorch's examples/models/whisper, and name the program in SPEECH_RUNNER"
    sizes = ({0: torch.export.Dim("samples", max=480_000)},)
    reshaping = tmp_path_factory.mktemp("runner") / "reshaping.pte"
    tools.lower(torch.export.export(AsAndroidGivesIt(), (torch.ones(9),), dynamic_shapes=sizes), reshaping)

    def run(report, recording):
        paths = {"model": report.path, "tokenizer": f"{report.tokenizer}/tokenizer.json", "audio": recording}
        flags = [f"--{name}_path={path}" for name, path in (paths | {"processor": reshaping}).items()]
        # More tokens than the file has room for, so it must end by itself.
        done = subprocess.run([runner, *flags, "--max_new_tokens=2000"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.partition(_REPORT)[0].strip()

    return run


@pytest.mark.parametrize("model", [tiny.transcriber, tiny.speller, "openai/whisper-tiny"])
def test_the_runner_shows_what_transformers_hears(tmp_path, saved, transcribe, model):
    report = tools.export(saved(model) if callable(model) else model, tmp_path / "m.pte")
    (recording,) = inputs.built_in(Medium.RECORDING)
    (answer,) = tools.predict(report.path, recording).answers
    assert report.agreement.share == 1 and len(answer.text) > 10
    assert transcribe(report, recording) == answer.text
