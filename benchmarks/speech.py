"""Whisper-tiny from a waveform to text, beside CTranslate2: time, size, and words that differ from the original's.

python -m benchmarks.speech [--threads 1 2] [--output FOLDER]

Files stay in the folder. Delete one to have it made again.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import ctranslate2
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from benchmarks.quantization_tasks import recordings
from benchmarks.report import table
from xnnlower import tools
from xnnlower.hub.tasks.answering import App
from xnnlower.hub.tasks.asking import loaded
from xnnlower.hub.tasks.forms import Form
from xnnlower.judging.answers import edit_distance
from xnnlower.runtime.timing import seconds_taken
from xnnlower.serialization.pte import read_pte
from xnnlower.stock import runtime as stock_runtime

NAME, RATE = "openai/whisper-tiny", 16000
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
THEIRS = "float32", "int8"


def prepare(folder: Path, calibration: list[np.ndarray], test: list[np.ndarray]) -> list[str]:
    """Makes each entrant's files, and returns the original's transcripts."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "auto.pte").exists():
        tools.export(NAME, folder / "auto.pte", language="en", quantize="auto", calibration=calibration)
    for name in THEIRS:
        if not (folder / name).exists():
            ctranslate2.converters.TransformersConverter(NAME).convert(str(folder / name), quantization=name)
    if not (path := folder / "original.json").exists():
        pipeline = transformers.pipeline("automatic-speech-recognition", NAME)
        options = {"num_beams": 1, "language": "en"}
        path.write_text(json.dumps([pipeline(wave, generate_kwargs=options)["text"] for wave in test]))
    return json.loads(path.read_text())


def ours(path: Path):
    tokenizer = Tokenizer.from_file(str(path.with_suffix(".tokenizer") / "tokenizer.json"))
    app = App(Form.of(read_pte(path)), loaded(str(path)), tokenizer)
    return lambda wave: app.answer(wave).text


def theirs(path: Path, threads: int):
    processor = transformers.AutoProcessor.from_pretrained(NAME)
    model = ctranslate2.models.Whisper(str(path), compute_type=path.name, intra_threads=threads)
    prompt = processor.tokenizer.convert_tokens_to_ids(PROMPT)

    def transcribe(wave: np.ndarray) -> str:
        features = processor(wave, sampling_rate=RATE, return_tensors="np").input_features
        (result,) = model.generate(ctranslate2.StorageView.from_array(features), [prompt], beam_size=1)
        return processor.tokenizer.decode(result.sequences_ids[0], skip_special_tokens=True)

    return transcribe


def measure(folder: Path, waves: list[np.ndarray], threads: int) -> tuple[dict[str, float], dict[str, list[str]]]:
    """Each entrant's mean milliseconds, and its transcripts. They take turns on each recording."""
    torch.set_num_threads(threads)
    stock_runtime.set_threads(threads)
    entrants = {"xnnlower, auto": ours(folder / "auto.pte")}
    entrants |= {f"CTranslate2, {name}": theirs(folder / name, threads) for name in THEIRS}
    texts, times = {name: [] for name in entrants}, dict.fromkeys(entrants, 0.0)

    def hear(name: str, wave: np.ndarray) -> None:
        texts[name].append(entrants[name](wave))

    for transcribe in entrants.values():
        transcribe(waves[0])
    for wave in waves:
        for name in entrants:
            time.sleep(0.2 * (threads > 1))  # The last entrant's threads spin for a while.
            times[name] += 1000 * seconds_taken(functools.partial(hear, name, wave)) / len(waves)
    return times, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", nargs="*", type=int, default=[1, 2])
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/speech"))
    arguments = parser.parse_args()
    calibration, test = ([wave[: 30 * RATE] for wave in waves] for waves in recordings(16, 20))
    folder = arguments.output
    original = [text.split() for text in prepare(folder, calibration, test)]
    files = [folder / "auto.pte", *(folder / name / "model.bin" for name in THEIRS)]
    for threads in arguments.threads:
        times, texts = measure(folder, test, threads)
        rows = []
        for (name, milliseconds), file in zip(times.items(), files, strict=True):
            edits = sum(edit_distance(text.split(), words) for text, words in zip(texts[name], original, strict=True))
            rows.append([name, f"{milliseconds:.0f}", f"{file.stat().st_size / 1e6:.1f}", str(edits)])
        differing = f"Words that differ, of {sum(map(len, original))}"
        print(table([f"Threads: {threads}", "ms", "MB", differing], rows), flush=True)


if __name__ == "__main__":
    main()
