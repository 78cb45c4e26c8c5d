"""Runs one fuzz target under atheris, or replays a finding.

    PYTHONPATH=.:tests python -P -m fuzz.run TARGET SECONDS
    PYTHONPATH=.:tests python -P -m fuzz.run TARGET FILE

The checkout comes first on the path because compiled modules cannot be instrumented.
"""

import argparse
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from fuzz import TARGETS

SECONDS_PER_INPUT = 20
MAX_INPUT_BYTES = 1024
DEFAULT_FOLDER = Path(__file__).parents[2] / ".tools" / "fuzz"
DONE = re.compile(r"#(\d+)\s+DONE\s+cov: (\d+) ft: (\d+) corp: (\d+)")


def fuzz(target, seconds):
    """libFuzzer ends the process that it runs in, so that is another one."""
    folder = Path(os.environ.get("FUZZ_FOLDER", DEFAULT_FOLDER)) / target
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    flags = [
        f"-max_total_time={seconds}",
        f"-timeout={SECONDS_PER_INPUT}",
        f"-max_len={MAX_INPUT_BYTES}",
        f"-artifact_prefix={folder}/",
    ]
    command = [sys.executable, "-P", "-m", "fuzz.engine", target, corpus, *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    log = result.stdout.decode(errors="replace")
    done = DONE.search(log)
    if result.returncode or not done:
        report = [line for line in log.splitlines() if not re.match(r"#\d+\s|INFO: ", line)]
        sys.exit("\n".join([*report[-80:], f"{target}: FAILED"]))
    executions, edges, features, inputs = map(int, done.groups())
    print(
        f"{target}: {executions:,} executions in {seconds} s, no finding; "
        f"coverage {edges:,} edges and {features:,} features, from {inputs:,} inputs"
    )


def main():
    parser = argparse.ArgumentParser(prog="fuzz.run")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("what", metavar="SECONDS|FILE")
    arguments = parser.parse_args()
    if not arguments.what.isdecimal():
        import_module(f"fuzz.{arguments.target}").test_one(Path(arguments.what).read_bytes())
    elif int(arguments.what):
        fuzz(arguments.target, int(arguments.what))
    else:
        parser.error("libFuzzer takes 0 seconds to mean for ever")


if __name__ == "__main__":
    main()
