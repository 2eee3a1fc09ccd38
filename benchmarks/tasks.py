"""Each task's file beside optimum's ONNX export on ONNX Runtime, from the raw input to the answer.

python -m benchmarks.tasks [--optimum-cli PATH] [--models detr ...] [--threads 1 2] [--output FOLDER]

optimum needs an older transformers, so its command comes from an environment of its own. Files stay in the folder.
Delete one to have it made again.
"""

import argparse
import functools
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import skimage.data
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.report import table
from xnnlower import tools
from xnnlower.hub.tasks.answering import App
from xnnlower.hub.tasks.asking import loaded
from xnnlower.hub.tasks.forms import Form, Medium, Task
from xnnlower.hub.tasks.inputs import built_in
from xnnlower.runtime.timing import time_in_turns
from xnnlower.serialization.pte import read_pte
from xnnlower.stock import runtime as stock_runtime
from xnnlower.support.sounds import read_recording

MODELS = {
    "resnet50": "microsoft/resnet-50",
    "detr": "facebook/detr-resnet-50",
    "segformer": None,
    "glpn": None,
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "bert_ner": "dslim/bert-base-NER",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "whisper": "openai/whisper-tiny",
    "t5": "google-t5/t5-small",
}
# Where optimum's name for a task is another.
OPTIMUM_TASKS = {
    Task.SEGMENTATION: "semantic-segmentation",
    Task.RERANKING: "text-classification",
    Task.TEXT_TO_TEXT: "text2text-generation-with-past",
}
TEXT = "translate English to German: The train from Lisbon reached Madrid two hours late, and nobody told us why."


def seeded(name: str, folder: Path) -> str:
    """SegFormer-B0 for 150 classes, or GLPN on the same encoder, with seeded weights."""
    torch.manual_seed(0)
    if name == "segformer":
        model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))
        processor = transformers.SegformerImageProcessor()
    else:
        model = transformers.GLPNForDepthEstimation(transformers.GLPNConfig())
        processor = transformers.GLPNImageProcessor()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def prepare(name: str, folder: Path, optimum: str) -> tuple[str, Path, Path]:
    """The model's name or folder, our file, and the folder of optimum's."""
    pte, onnx, weights = (folder / f"{name}{suffix}" for suffix in (".pte", ".onnx", ""))
    model = MODELS[name] or (str(weights) if weights.exists() else seeded(name, weights))
    if not pte.exists():
        tools.export(model, pte, target="host", check=False)
    if not onnx.exists():
        form = Form.of(read_pte(pte))
        task = OPTIMUM_TASKS.get(form.task, form.task) + "-with-past" * (form.task is Task.SPEECH and not form.labels)
        options = ["--task", task, "--library-name", "transformers", "--no-post-process"]
        subprocess.run([optimum, "export", "onnx", "--model", model, *options, onnx], check=True)
    return model, pte, onnx


def input_for(form: Form):
    if form.task.medium is Medium.PHOTOGRAPH:
        return np.array(Image.fromarray(skimage.data.coffee()).resize((640, 480)))
    if form.task.medium is Medium.RECORDING:
        return np.tile(read_recording(*built_in(Medium.RECORDING), form.sample_rate, []), 2)
    return ("When did the train come?", TEXT) if form.task.medium is Medium.PAIR else TEXT


class Session:
    def __init__(self, path: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its threads would otherwise spin through our turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options)
        self._inputs, self._outputs = (
            [x.name for x in xs] for xs in (self._session.get_inputs(), self._session.get_outputs())
        )

    def __call__(self, arrays) -> dict[str, np.ndarray]:
        results = self._session.run(None, {name: np.asarray(arrays[name]) for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))


def generator(folder: Path, threads: int, start: int, steps: int):
    """A bare greedy loop, which is faster than optimum's `generate`. It makes as many calls as our file does."""
    names = "encoder_model", "decoder_model", "decoder_with_past_model"
    encoder, first, later = (Session(folder / f"{name}.onnx", threads) for name in names)

    def generate(prepared) -> list[int]:
        known = {"encoder_hidden_states": encoder(prepared)["last_hidden_state"]}
        known["encoder_attention_mask"], tokens = prepared.get("attention_mask"), [start]
        for step in range(steps):
            results = (later if step else first)(known | {"input_ids": [tokens[-1:]], "cache_position": [step]})
            known |= {name.replace("present", "past_key_values"): value for name, value in results.items()}
            tokens.append(int(results["logits"][0, -1].argmax()))
        return tokens

    return generate


def peer(model: str, folder: Path, app: App, given, threads: int):
    """transformers' preparation, ONNX Runtime, and the least that gives the same answer as our file."""
    task = app.form.task
    if task.medium is Medium.PHOTOGRAPH:
        processor = transformers.AutoImageProcessor.from_pretrained(model)
        prepared = functools.partial(processor, given, return_tensors="pt")
    elif task.medium is Medium.RECORDING:
        processor = transformers.AutoFeatureExtractor.from_pretrained(model)
        prepared = functools.partial(processor, given, sampling_rate=app.form.sample_rate, return_tensors="np")
    else:
        processor = transformers.AutoTokenizer.from_pretrained(model)
        prepared = functools.partial(processor, *given if task.medium is Medium.PAIR else [given], return_tensors="np")
    if (folder / "encoder_model.onnx").exists():
        steps = len(list(app.steps(app.call("encoder", *app.pieces(given)[0])[0])))
        start = transformers.AutoConfig.from_pretrained(model).decoder_start_token_id
        generate = generator(folder, threads, start, steps)
        return lambda: generate(dict(prepared()))
    session = Session(folder / "model.onnx", threads)

    def answer():
        inputs = prepared()
        results = SimpleNamespace(**{name: torch.from_numpy(x) for name, x in session(inputs).items()})
        if task is Task.DETECTION:
            return processor.post_process_object_detection(results, 0.5, [given.shape[:2]])
        if task is Task.SEGMENTATION:
            size = inputs["pixel_values"].shape[2:]
            return torch.nn.functional.interpolate(results.logits, size, mode="bilinear").numpy().argmax(1)
        if task is Task.EMBEDDING:
            return torch.nn.functional.normalize(results.last_hidden_state.mean(1))
        return results.predicted_depth if task is Task.DEPTH else results.logits.softmax(-1).max(-1)

    return answer


def measure(model: str, pte: Path, onnx: Path, threads: int) -> list[str]:
    torch.set_num_threads(threads)
    stock_runtime.set_threads(threads)
    form, file = Form.of(read_pte(pte)), pte.with_suffix(".tokenizer") / "tokenizer.json"
    app, given = App(form, loaded(str(pte)), file.exists() and Tokenizer.from_file(str(file))), input_for(form)
    runners = {"ours": lambda: app.answer(given), "theirs": peer(model, onnx, app, given, threads)}
    ours, theirs = time_in_turns(runners, rounds=3, seconds=1.5, warmup=1).values()
    return [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--optimum-cli", default="optimum-cli")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", nargs="*", type=int, default=[1, 2])
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/tasks"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    files = {name: prepare(name, arguments.output, arguments.optimum_cli) for name in arguments.models}
    for threads in arguments.threads:
        rows = [[name, *measure(*each, threads)] for name, each in files.items()]
        print(table([f"ms, threads: {threads}", "xnnlower", "ONNX Runtime", "Speed"], rows), flush=True)


if __name__ == "__main__":
    main()
