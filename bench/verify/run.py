"""Time `moeckpt verify`, with all three checks, beside transformers on the same checkpoints.

Every figure is of a whole process, with the files in the page cache. Needs torch, transformers and accelerate.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Run:
    seconds: float
    peak_mib: float
    output: str


def run(command: list[str]) -> Run:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=errors).pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}{errors.read()}")
        return Run(seconds, usage.ru_maxrss / 1024, output.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moeckpt", help="the binary")
    parser.add_argument("dir", type=Path, help="where the checkpoints are written, unless they are there")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--layers", default="6")
    parser.add_argument("--tokens", default="512")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    a, b, megatron = (str(args.dir / name) for name in ("a", "b", "megatron"))
    synth = ["--like", "qwen3-30b-a3b", "--layers", args.layers]
    for path, command in {
        a: ["synth", a, *synth],
        b: ["synth", b, *synth],
        megatron: ["convert", a, megatron, "--to", "megatron", "--tp", "2", "--pp", "2", "--ep", "2"],
    }.items():
        if not os.path.exists(path):
            run([args.moeckpt, *command, "--no-sync"])

    verify = [args.moeckpt, "verify", "--device", args.device, "--tokens", args.tokens]
    commands = {
        "transformers": [sys.executable, str(Path(__file__).with_name("baseline.py")), a, b, args.device, args.tokens],
        "moeckpt, hf against hf": [*verify, a, b],
        "moeckpt, hf against megatron": [*verify, a, megatron],
    }
    # The first round warms the caches. Taking turns spreads any drift of the machine over all.
    rounds = [{name: run(command) for name, command in commands.items()} for _ in range(1 + args.repeats)][1:]
    whole = statistics.median(r["transformers"].seconds for r in rounds)
    after_imports = statistics.median(float(r["transformers"].output) for r in rounds)
    print(rounds[-1]["moeckpt, hf against megatron"].output)
    print(f"transformers after its imports: {after_imports:.2f} s")
    for name in commands:
        times = [r[name].seconds for r in rounds]
        median = statistics.median(times)
        print(
            f"{name}: {median:.2f} s ({min(times):.2f} to {max(times):.2f}),",
            f"{max(r[name].peak_mib for r in rounds):.0f} MiB resident;",
            f"{whole / median:.1f}x transformers, {after_imports / median:.1f}x after its imports",
        )


if __name__ == "__main__":
    main()
