"""The process in which atheris runs: `fuzz.engine TARGET CORPUS [libFuzzer's flags]`."""

import sys
from importlib import import_module
from pathlib import Path

import atheris


def main(name, corpus, *flags):
    with atheris.instrument_imports(include=["pgguard"], enable_loader_override=False):
        frames = import_module("pgguard.wire.frames")
        if not frames.__file__.endswith(".py"):
            sys.exit("a compiled pgguard cannot be instrumented: run with PYTHONPATH=.:tests")
        target = import_module(f"fuzz.{name}")
    for number, seed in enumerate(target.seeds()):
        Path(corpus, f"seed-{number}").write_bytes(seed)
    atheris.Setup([sys.argv[0], corpus, *flags], target.test_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
