#!/usr/bin/python3
"""Runs rdma-core's own tests, unmodified, from the distribution's package.

    softhca run -- tests/rdma_core/run.py [--record] [WORD...]
    softhca run --efa -- tests/rdma_core/run.py --efa [WORD...]

Fails if any test fails, or if one named in must_pass.txt does not pass. With --efa it runs
only the tests of EFA, and none of those may skip.
"""

import argparse
import faulthandler
import gzip
import importlib
import sys
import tempfile
import unittest
from pathlib import Path

PACKAGED = Path("/usr/share/doc/rdma-core/tests")
MUST_PASS = Path(__file__).with_name("must_pass.txt")
NEEDS_HARDWARE = ("mlx5", "efa", "cuda")
TESTS_IN_RELEASE_44 = 170
SECONDS_PER_TEST = 60
EXIT_SKIPPED = 77


class Result(unittest.TextTestResult):
    """Keeps the names of the tests that passed, and ends a run that hangs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.passed = set()

    def startTest(self, test):
        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True)
        super().startTest(test)

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed.add(test.id())


def unpack(source, package, efa):
    """Copies the suite. The package compresses its larger files."""
    package.mkdir()
    for file in [*source.glob("*.py"), *source.glob("*.py.gz")]:
        name = file.name.removesuffix(".gz")
        is_wanted = "efa" in name if efa else not any(word in name for word in NEEDS_HARDWARE)
        if name.startswith("test_") and not is_wanted:
            continue
        text = file.read_bytes()
        (package / name).write_bytes(text if name == file.name else gzip.decompress(text))


def flatten(suite):
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from flatten(item)
        else:
            yield item


def load(package):
    """Loads the tests as the suite's own run_tests.py does."""
    sys.path[:0] = [str(package.parent), str(package)]
    sys.argv[1:] = ["--dev", "softhca0"]
    importlib.import_module("args_parser").parser.parse_args()
    module = importlib.import_module(package.name)
    return list(flatten(unittest.defaultTestLoader.loadTestsFromModule(module)))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only tests whose names contain one")
    parser.add_argument("--source", type=Path, default=PACKAGED, help="the suite's folder")
    parser.add_argument("--efa", action="store_true", help="run the tests of EFA")
    parser.add_argument("--record", action="store_true", help="add passes to must_pass.txt")
    return parser.parse_args()


def main():
    args = parse_arguments()
    if not (args.source / "run_tests.py").exists():
        print(f"{args.source} is missing: install rdma-core and python3-pyverbs", file=sys.stderr)
        return EXIT_SKIPPED

    def is_chosen(name):
        return not args.words or any(word in name for word in args.words)

    listed = set(MUST_PASS.read_text().split())
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "tests")
        unpack(args.source, package, args.efa)
        tests, required = load(package), listed
        if args.efa:
            required = {test.id() for test in tests}
        elif len(tests) != TESTS_IN_RELEASE_44:
            print(f"This is not rdma-core 44: running only the tests in {MUST_PASS.name}.")
            tests = [test for test in tests if test.id() in listed]
            required = {test.id() for test in tests}
        tests = [test for test in tests if is_chosen(test.id())]
        runner = unittest.TextTestRunner(verbosity=2, resultclass=Result)
        result = runner.run(unittest.TestSuite(tests))

    lost = sorted(filter(is_chosen, required - result.passed))
    for name in lost:
        print(f"must pass, but did not: {name}")
    if args.record:
        MUST_PASS.write_text("".join(f"{name}\n" for name in sorted(listed | result.passed)))
    else:
        for name in sorted(result.passed - required):
            print(f"passes, but is not in {MUST_PASS.name}: {name}")
    print(f"{len(result.passed)} of {len(tests)} passed")
    return 0 if result.passed and result.wasSuccessful() and not lost else 1


if __name__ == "__main__":
    sys.exit(main())
