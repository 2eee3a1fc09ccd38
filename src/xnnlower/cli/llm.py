"""The commands for language models, and how their reports read."""

from __future__ import annotations

import collections
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.filesize import decimal as file_size
from rich.segment import Segment, Segments

from xnnlower import tools
from xnnlower.cli import arguments
from xnnlower.cli.rendering import Parts, counted, requirements
from xnnlower.cli.terminal import text

if TYPE_CHECKING:  # Importing the reports would import torch.
    from xnnlower.tools.generating import Generation
    from xnnlower.tools.llm_export import LlmExport


def add_commands(command: arguments.AddCommand) -> None:
    llm = command("llm", "Export a Hugging Face language model for ExecuTorch's LLM runner, and check the file.")
    llm.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    llm.add_argument(
        "-o", "--output", required=True, metavar="PTE", help="the file to write; the tokenizer goes beside it"
    )
    llm.add_argument("--context", type=arguments.count, metavar="N", help="tokens to remember (default: 2048)")
    llm.add_argument(
        "--quantize",
        choices=("int4", "int8", "none"),
        help="int4 with 8 bits where they matter most (the default), int8 throughout, or float32",
    )
    llm.add_argument("--calibration", metavar="FILE", help="text like the app's own (default: a built-in mix)")
    arguments.add_target(llm)
    llm.add_argument("--runtime", metavar="VERSION", help="the oldest ExecuTorch that must load the file")
    llm.add_argument("--text-only", action="store_true", help="leave out the vision tower of a model that sees images")
    llm.add_argument(
        "--trust-remote-code", action="store_true", help="let the model run Python code that it comes with"
    )
    llm.set_defaults(render=render_export)

    generate = command("generate", "Answer a prompt with a language model's file, on ExecuTorch's LLM runner.")
    generate.add_argument("pte", metavar="PTE", help="a file from `xnnlower llm`")
    generate.add_argument("prompt", nargs="*", metavar="PROMPT", help="the turns of a chat (default: lines of stdin)")
    generate.add_argument(
        "--image", action="append", metavar="FILE", help="a picture for the first turn; may be repeated"
    )
    generate.add_argument("--system", metavar="TEXT", help="a system message")
    generate.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    generate.add_argument("--max-tokens", type=arguments.count, metavar="N", help="the most new tokens (default: 256)")
    generate.add_argument("--temperature", type=float, metavar="X", help="up to 1 (default: 0, the likeliest token)")
    generate.add_argument("--tokenizer", metavar="FOLDER", help="where tokenizer.json is (default: beside the file)")
    generate.add_argument("--threads", type=arguments.count, metavar="N", help="threads to run on (default: 1)")
    generate.set_defaults(call=_generate_aloud, render=_generation)


def render_export(report: LlmExport, every_row: bool) -> Parts:
    precision = "float32" if report.quantize == "none" else report.quantize
    yield text(f"Wrote {report.path} ({file_size(report.bytes)}, {precision}) and {report.tokenizer}", "bold")
    yield text(f"{counted(report.delegates, 'delegate')}, and a context of {report.model.context} tokens.")
    if report.model.positions > report.model.context:
        yield text(f"A chat can go on to {report.model.positions} tokens, forgetting the oldest.")
    groups = collections.defaultdict(list)
    for layer in report.layers:
        groups[layer.bits, layer.reason].append(layer.rows * layer.columns)
    for (bits, reason), sizes in sorted(groups.items()):
        share = sum(sizes) / sum(map(sum, groups.values()))
        yield text(
            f"  {bits} bits: {counted(len(sizes), 'product')}, {share:.0%} of the weights" + (reason and f" ({reason})")
        )
    yield from requirements(report.requirements)
    close = report.closeness
    yield text(
        f"Divergence from the original on held-out text: {close.divergence:.4f} nats a token. "
        f"Both pick the same token at {close.same_top_token:.0%} of {close.positions} positions.",
        "green",
    )
    if seen := report.image_closeness:
        yield text(f"It takes images. After a photograph, the divergence is {seen.divergence:.4f} nats.", "green")


def _generate_aloud(console: Console | None, prompt: Sequence[str] = (), **options: Any) -> Generation:
    prompts = prompt or (line.rstrip("\r\n") for line in sys.stdin if line.strip())
    if console is None:
        return tools.generate(prompt=prompts, **options)

    def turns() -> Iterator[str]:
        options["progress"]("")
        for each in prompts:
            yield each
            console.print()

    def show(part: str) -> None:
        # Line breaks and tabs are the text's own. A terminal's escapes are not obeyed.
        console.print(Segments([Segment(re.sub(r"[^\n\t]+", lambda match: text(match[0]).plain, part))]), end="")

    return tools.generate(prompt=turns(), **options, on_text=show)


def _generation(report: Generation, every_row: bool) -> Parts:
    speed = "" if report.tokens_per_second is None else f" at {report.tokens_per_second:.1f} a second"
    prompt = f"{counted(report.prompt_tokens, 'token')} at {report.prompt_tokens_per_second:.1f} a second"
    yield text(f"Prompt: {prompt}. Answer: {counted(len(report.tokens), 'token')}{speed}.", "dim")
