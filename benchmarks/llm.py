"""`xnnlower llm` beside ExecuTorch's recipe, and beside that recipe with our partitioner. Linux only.

python -m benchmarks.llm FOLDER

The exports take half an hour. They stay in the folder, and a later run makes only those that are missing.
"""

import argparse
import functools
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from xnnlower.hub.decoders import sessions
from xnnlower.hub.dependencies import require_attention_kernels
from xnnlower.hub.texts import held_out_sample
from xnnlower.judging.logits import Closeness, piece_ends
from xnnlower.runtime.timing import time_in_turns
from xnnlower.stock import runtime as stock_runtime
from xnnlower.stock.process import StockProcess

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTS = {
    "recipe": ["benchmarks.llm_recipe", MODEL],
    "swapped": ["benchmarks.llm_recipe", "--swap", MODEL],
    "xnnlower": ["xnnlower", "llm", MODEL, "-o"],
}
THREADS, TURNS = (1, 2), 3
PHASES = {  # Each call's first position and number of tokens.
    "prompt of 512": [(position, 128) for position in range(0, 512, 128)],
    "decoding after 16": [(16 + step, 1) for step in range(24)],
    "decoding after 1,024": [(1024 + step, 1) for step in range(24)],
}


def export(name: str, pte: Path) -> dict[str, float]:
    record = pte.with_suffix(".json")
    if not (pte.exists() and record.exists()):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [sys.executable, "-m", *EXPORTS[name], pte], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        record.write_text(json.dumps({"export CPU seconds": seconds}))
    return {"file MB": pte.stat().st_size / 1e6, **json.loads(record.read_text())}


def peak_megabytes(pte: str) -> float:
    """What loading and running the file adds to a fresh child's resident memory, at its highest."""

    def megabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    require_attention_kernels()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = megabytes("VmRSS")
    sessions.logits_after(pte, list(range(260)), [128, 256, 257, 258, 259, 260])
    return megabytes("VmHWM") - before


def memory_and_closeness(pte: Path, tokens: torch.Tensor, original: torch.Tensor) -> dict[str, float]:
    ends = piece_ends(len(tokens), 128)
    with StockProcess() as process:
        from benchmarks import llm  # By a name that the child can import.

        peak = process.call("apply", llm.peak_megabytes, str(pte))
        logits = process.call("apply", sessions.logits_after, str(pte), tokens.tolist(), ends)
    close = Closeness.of(torch.from_numpy(logits), original[[end - 1 for end in ends]])
    return {"peak MB": peak, "divergence": close.divergence, "same top token": close.same_top_token}


def speeds(files: dict[str, Path], threads: int) -> dict[tuple[str, str], float]:
    """Tokens a second, by file and phase. The files take turns."""
    stock_runtime.set_threads(threads)
    runners = {}
    for name, pte in files.items():
        session = sessions.Session(str(pte))
        feed(session, [(position, 128) for position in range(0, 1152, 128)])  # Fills the cache, and warms up.
        runners |= {(name, phase): functools.partial(feed, session, calls) for phase, calls in PHASES.items()}
    times = time_in_turns(runners, rounds=TURNS, warmup=0)
    return {key: 1000 * sum(count for _, count in PHASES[key[1]]) / time for key, time in times.items()}


def feed(session: sessions.Session, calls: list[tuple[int, int]]) -> None:
    for position, count in calls:
        session.step([1] * count, position)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    files = {name: arguments.folder.resolve() / f"{name}.pte" for name in EXPORTS}
    rows = {name: export(name, pte) for name, pte in files.items()}

    tokens = held_out_sample(AutoTokenizer.from_pretrained(MODEL), 2048)
    with torch.no_grad():
        original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(tokens).logits[0]
    for name, pte in files.items():
        rows[name] |= memory_and_closeness(pte, tokens[0], original)
    torch.set_num_threads(1)  # Attention calls torch's BLAS, which would add threads of its own.
    for threads in THREADS:
        for (name, phase), speed in speeds(files, threads).items():
            rows[name][f"{phase}, threads: {threads}"] = speed

    print("| |", " | ".join(rows), "|\n|", " --- |" * (len(rows) + 1))
    for figure in rows["xnnlower"]:
        print(f"| {figure} |", " | ".join(f"{row[figure]:.4g}" if figure in row else "" for row in rows.values()), "|")


if __name__ == "__main__":
    main()
