"""The commands and their options. An option has the name of the tool function's parameter that it sets."""

import argparse
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any, NoReturn

from xnnlower.backend.target import TARGET_NAMES

AddCommand = Callable[[str, str], argparse.ArgumentParser]  # Takes a name and a summary.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"xnnlower: error: {message} (see `{self.prog} --help`)\n")


class _CommandParser(_Parser):
    """Takes options between its positional arguments, as in `run model.pte -o out.npz in.npy`."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_parsing:  # Intermixed parsing calls back here.
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


def build_parser(*command_files: Callable[[AddCommand], None]) -> argparse.ArgumentParser:
    """A command in a file of its own adds itself, and names its renderer with `set_defaults(render=...)`."""
    parser = _Parser(prog="xnnlower", description="Lower PyTorch models to XNNPACK for ExecuTorch, and look into them.")
    parser.add_argument("--version", action="version", version=f"xnnlower {importlib.metadata.version('xnnlower')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An option that is not given is left out, so that the tool function's default applies.
        subparser = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        output = subparser.add_argument_group("output")
        output.add_argument("--json", action="store_true", help="print the report as JSON")
        output.add_argument("--debug", action="store_true", help="show tracebacks, and what torch and the model print")
        return subparser

    lower = command("lower", "Write a .pte file, after checking it against eager PyTorch.")
    _add_model(lower)
    add_writing(lower)

    explain = command("explain", "Say what is delegated, what is not and why, and whether the file will load.")
    _add_model(explain)
    explain.add_argument("--strict", action="store_true", help="exit with status 1 if any operator stays outside")
    _add_all(explain)

    verify = command("verify", "Compare with eager PyTorch on ExecuTorch's runtime, set up as on a phone.")
    _add_model(verify)
    verify.add_argument("pte", nargs="?", metavar="PTE", help="the file to check (default: a fresh lowering)")
    _add_data(verify)
    _add_tolerance(verify)

    bench = command("bench", "Time our file, the stock partitioner's and eager PyTorch, in turns.")
    _add_model(bench)
    _add_tuning(bench)
    bench.add_argument("--runs", type=count, metavar="N", help="timed runs of each (default: 20)")

    profile = command("profile", "Show the time per operator and per module.")
    _add_pte(profile)
    profile.add_argument("--inputs", nargs="+", metavar="FILE", help=".npy or .npz files (default: random inputs)")
    profile.add_argument("--runs", type=count, metavar="N", help="timed runs (default: 10)")
    profile.add_argument("--phase", choices=("decode", "prompt"), help="of a language model (default: decode)")
    profile.add_argument("--html", metavar="FILE", help="write a page with charts and a sortable table")
    profile.add_argument("--trace", metavar="FILE", help="write a trace for Perfetto")
    _add_all(profile)

    inspect = command("inspect", "List a .pte file's delegates, nodes, shapes and weights.")
    inspect.add_argument("pte", metavar="PTE", help="a file from this or the stock partitioner")
    inspect.add_argument("--method", metavar="NAME", help="the one method to list (default: all)")
    _add_data(inspect)
    _add_all(inspect)

    run = command("run", "Run a .pte file and save its outputs.")
    _add_pte(run)
    run.add_argument("inputs", nargs="*", metavar="INPUTS", help="one .npy file for each input, or one .npz")
    run.add_argument(
        "-o", "--output", default="outputs.npz", metavar="FILE", help=".npz or .npy (default: outputs.npz)"
    )
    for add_commands in command_files:
        add_commands(command)
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .pt2 file from torch.export.save, or module:function or file.py:function, which returns an exported "
        "program, (module, inputs), or a dict of those by method. Loading any of them can run code",
    )
    parser.add_argument(
        "--inputs", nargs="+", metavar="FILE", help="arrays, images, WAV files or folders (default: the example inputs)"
    )
    parser.add_argument("--method", metavar="NAME", help="the one method to take (default: all that the model has)")
    parser.add_argument(
        "--state",
        choices=("shared", "passed"),
        help="passed makes the buffers that methods share their results and arguments, as Android and iOS need "
        "(default: shared)",
    )
    add_lowering(parser)


def add_writing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="PTE", help="the file to write")
    parser.add_argument("--data", metavar="PTD", help="write the weights apart, to this file")
    _add_tuning(parser)
    _add_tolerance(parser)
    parser.add_argument("--no-check", dest="check", action="store_false", help="write the file without running it")
    parser.add_argument("--save-plan", metavar="JSON", help="write each layer's precision, to edit and give as --plan")
    parser.add_argument("--html", metavar="FILE", help="write a page on the accuracy of the quantized file")
    _add_all(parser)


def add_lowering(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--runtime", metavar="VERSION", help="the oldest ExecuTorch that must load the file (default: 1.4.1)"
    )
    parser.add_argument(
        "--precision",
        choices=("fp32", "fp16"),
        help="fp16 runs a float32 model mostly in float16, which changes its results (default: fp32)",
    )
    parser.add_argument(
        "--keep-float32", nargs="+", metavar="MODULE", help="modules that --precision fp16 leaves alone"
    )
    text = "threads that the app will use (default: a file that suits 1 to 4; --tune and bench take 1)"
    parser.add_argument("--threads", type=count, metavar="N", help=text)
    text = "the most memory that running may take, weights included. Large frames then run in more bands"
    parser.add_argument("--max-memory", type=_megabytes, metavar="MB", help=text)
    _add_quantization(parser.add_argument_group("quantization"))


def _add_quantization(group: Any) -> None:
    group.add_argument(
        "--quantize",
        choices=("auto", "static", "dynamic", "int4"),
        help="auto chooses each layer's precision to keep --min-sqnr. The others give all layers int8 weights with "
        "static or dynamic int8 activations, or all linear layers int4 weights",
    )
    group.add_argument(
        "--calibration", nargs="+", metavar="FILE", help="real inputs for --quantize, --plan or --precision fp16"
    )
    group.add_argument(
        "--min-sqnr", type=float, metavar="DB", help="the signal-to-noise ratio that auto must keep (default: 20)"
    )
    group.add_argument("--prefer", choices=("speed", "size"), help="what auto makes the best of (default: speed)")
    group.add_argument(
        "--refine",
        nargs="+",
        choices=("ranges", "bias", "equalize", "smooth", "rounding", "all"),
        help="ways to lose less at the same speed (default: all for auto, and none for the others)",
    )
    group.add_argument("--embeddings", choices=("float32", "int8", "int4"), help="the precision of lookup tables")
    group.add_argument("--plan", metavar="JSON", help="quantize as this file from --save-plan says")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGET_NAMES, help="the CPU to be fastest on (default: any)")


def _add_pte(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pte", metavar="PTE", help="a file from this or the stock partitioner")
    parser.add_argument("--method", metavar="NAME", help="the method to run (default: forward)")
    add_running(parser)


def add_running(parser: argparse.ArgumentParser) -> None:
    _add_data(parser)
    parser.add_argument("--threads", type=count, metavar="N", help="threads to run on (default: 1)")


def _add_data(parser: argparse.ArgumentParser) -> None:
    text = "a file of weights that were saved apart. Repeat it for several"
    parser.add_argument("--data", action="append", metavar="PTD", help=text)


def _add_tuning(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tune", action="store_true", help="choose among kernels by timing them")
    parser.add_argument("--device", metavar="RUNNER", help="time on a phone, through adb and this executor_runner")
    parser.add_argument("--serial", help="the phone to use, if several are connected")


def _add_tolerance(parser: argparse.ArgumentParser) -> None:
    text = "the error to allow, relative to an output's largest value (default: by precision, 1e-4 for float32)"
    parser.add_argument("--tolerance", type=_tolerance, metavar="X", help=text)


def _add_all(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="print every row of each table")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _megabytes(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(?:([MG])B?)?", text.upper())) or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 300, 300MB or 1.5GB")
    return float(match[1]) * (1000 if match[2] == "G" else 1)


def _tolerance(text: str) -> float:
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
