"""The lines of Kotlin and Swift that call a task's file."""

from collections.abc import Sequence
from pathlib import PurePath

from xnnlower.hub.decoders.files import TOKENIZER_FILE, tokenizer_folder
from xnnlower.hub.tasks.forms import DECODER, ENCODER, Form, Medium, Task

# What else needs a backslash in a string, and how a character is spelled by its number.
_KOTLIN, _SWIFT = ("$", "\\u{:04x}"), ("", "\\u{{{:x}}}")
# Each result's name, whether it holds floats, and what it is.
_RESULTS = {
    Task.IMAGE_CLASSIFICATION: [("scores", True, "one for each of get_labels")],
    Task.DETECTION: [
        ("scores", True, "one for each guess; keep those over 0.5"),
        ("labels", False, "indices into get_labels"),
        ("boxes", True, "left, top, right and bottom, in the frame's pixels"),
    ],
    Task.SEGMENTATION: [("classes", False, "rows of indices into get_labels, which cover the frame")],
    Task.DEPTH: [("depths", True, "rows that cover the frame")],
    Task.TEXT_CLASSIFICATION: [("scores", True, "one for each of get_labels")],
    Task.TOKEN_CLASSIFICATION: [("scores", True, "for each token, one for each of get_labels")],
    Task.EMBEDDING: [("embedding", True, "compare two by their cosine")],
    Task.RERANKING: [("score", True, "higher is more relevant")],
}


def kotlin(form: Form, name: str, data: Sequence[str]) -> str:
    def path(file: str | PurePath) -> str:
        return f"File(folder, {_literal(file, *_KOTLIN)}).path"

    if form.task is Task.SPEECH:
        files = ", ".join([path(name), path(_tokenizer(name)), *map(path, data)])
        config = f"AsrTranscribeConfig(maxNewTokens = {form.max_new_tokens})"
        return f"// {_input(form, name)}\nval text = AsrModule({files}).use {{ it.transcribe(wavPath, {config}) }}"
    lines = [f"val module = Module.load({path(name)})", f"// {_input(form, name)}"]
    if data:
        lines[0] += "  // This class takes no .ptd file, so export without --data for it."
    if form.task.medium is Medium.PHOTOGRAPH:
        inputs = ["EValue.from(Tensor.fromBlobUnsigned(rgb, longArrayOf(height, width, 3)))"]
    else:
        lines.append("fun row(x: LongArray) = EValue.from(Tensor.fromBlob(x, longArrayOf(1, x.size.toLong())))")
        inputs = [f"row({row})" for row in _rows(form)]
    if form.max_new_tokens:
        lines += [
            f'val encoded = module.execute("{ENCODER}", {inputs[0]})[0]',
            "val tokens = mutableListOf<Long>()",
            "do {",
            "    val token = row(longArrayOf(tokens.lastOrNull() ?: 0L))",
            "    val position = EValue.from(Tensor.fromBlob(longArrayOf(tokens.size.toLong()), longArrayOf(1)))",
            f'    val logits = module.execute("{DECODER}", token, encoded, position)[0].toTensor().dataAsFloatArray',
            "    tokens += logits.indices.maxBy { logits[it] }.toLong()",
            f"}} while (tokens.last() !in setOf({', '.join(f'{token}L' for token in form.eos_ids)}))",
        ]
    else:
        lines.append(f"val results = module.forward({', '.join(inputs)})")
        for number, (result, is_float, meaning) in enumerate(_RESULTS[form.task]):
            kind = "Float" if is_float else "Int"
            lines.append(f"val {result} = results[{number}].toTensor().dataAs{kind}Array  // {meaning}")
    return "\n".join(lines)


def swift(form: Form, name: str, data: Sequence[str]) -> str:
    def path(file: str) -> str:
        return f"folder.appendingPathComponent({_literal(file, *_SWIFT)}).path"

    apart = f", dataFilePaths: [{', '.join(map(path, data))}]" if data else ""
    lines = [f"let module = Module(filePath: {path(name)}{apart})", f"// {_input(form, name, has_runner=False)}"]
    inputs = {
        Medium.PHOTOGRAPH: ["Tensor<UInt8>(rgb, shape: [height, width, 3])"],
        Medium.RECORDING: ["Tensor<Float>(samples, shape: [1, samples.count, 1])"],
    }.get(form.task.medium, [f"Tensor<Int64>({row}, shape: [1, ids.count])" for row in _rows(form)])
    if form.max_new_tokens:
        lines += [
            f'let encoded: Tensor<Float> = try module.execute("{ENCODER}", {inputs[0]})',
            "var tokens: [Int64] = []",
            "repeat {",
            "    let token = Tensor<Int64>([tokens.last ?? 0], shape: [1, 1])",
            "    let position = Tensor<Int64>([Int64(tokens.count)], shape: [1])",
            f'    let logits: Tensor<Float> = try module.execute("{DECODER}", token, encoded, position)',
            "    tokens.append(Int64(logits.scalars().enumerated().max { $0.element < $1.element }!.offset))",
            f"}} while !{form.eos_ids}.contains(tokens.last!)",
        ]
    else:
        lines.append(f"let results: [Value] = try module.forward([{', '.join(inputs)}])")
        for number, (result, is_float, meaning) in enumerate(_RESULTS[form.task]):
            kind = "Float" if is_float else "Int32"
            lines.append(f"let {result} = try Tensor<{kind}>(results[{number}]).scalars()  // {meaning}")
    return "\n".join(lines)


def _rows(form: Form) -> list[str]:
    return ["ids", "typeIds"] if form.takes_token_types else ["ids"]


def _tokenizer(name: str) -> PurePath:
    return tokenizer_folder(name) / TOKENIZER_FILE


def _input(form: Form, name: str, has_runner: bool = True) -> str:
    """What the lines take, for a comment."""
    if form.task.medium is Medium.PHOTOGRAPH:
        least, most = (f"{width}x{height}" for height, width, _ in (form.min_shape, form.max_shape))
        return f"rgb: three bytes a pixel, row by row, of {most if least == most else f'{least} to {most}'} pixels"
    tokenizer = _literal(_tokenizer(name), *_SWIFT)
    if form.task.medium is Medium.RECORDING:
        assert form.sample_rate is not None
        sound = f"one channel at {form.sample_rate} Hz, of {form.max_shape[1] / form.sample_rate:g} seconds at most"
        return f"wavPath: {sound}" if has_runner else f"samples: {sound}. {tokenizer} turns the tokens into text"
    text = "the query and the document" if form.task.medium is Medium.PAIR else "the text"
    prompt = ", after get_prompt" if form.prompt else ""
    return f"ids: what {tokenizer} makes of {text}{prompt}, {form.max_shape[1]} tokens at most"


def _literal(text: str | PurePath, special: str, escape: str) -> str:
    def spelled(character: str) -> str:
        if character in f'"\\{special}':
            return f"\\{character}"
        return character if character.isprintable() or ord(character) > 0xFFFF else escape.format(ord(character))

    return '"' + "".join(map(spelled, text.as_posix() if isinstance(text, PurePath) else text)) + '"'
