"""Runs the stacks that scripts/stacks has installed, and prints a table of the results."""

import shutil
import subprocess
import sys

from nodes import Failure, cluster
from runs import RUNS, STACKS, Run, version

LOGS = STACKS / "logs"
MIB = 1 << 20


def attempt(run: Run, count: int, name: str) -> tuple[bool, str]:
    """Whether the run passes on this many nodes, and its cell of the table."""
    logs = LOGS / name
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    try:
        with cluster(count, logs, run.variables) as nodes:
            payload = run.function(nodes[0], nodes[-1])
            counters = [node.counters() for node in nodes]
        moved = sum(each["bytes"] for each in counters)
        if moved < payload:
            raise Failure(f"the device moved {moved} bytes of {payload}")
        if "rnr" in run.variables.get("SOFTHCA_FAULT", "") and not any(
            each["rnr_naks"] for each in counters
        ):
            raise Failure("no message was turned away")
        if count > 1 and not all(each["packets_received"] for each in counters):
            raise Failure("a node received no RoCE packet")
    except (Failure, subprocess.SubprocessError) as failure:
        print(f"{name}: {failure}; see {logs}", file=sys.stderr)
        return False, "FAILED"
    return True, f"{moved / MIB:.1f} / {payload / MIB:.1f}"


def main() -> int:
    rows = ["| Stack | Run | One node | Two nodes |", "|---|---|---|---|"]
    failures = 0
    for stack in sys.argv[1:]:
        for index, run in enumerate(RUNS[stack], 1):
            cells = {1: "", 2: ""}
            for count in run.nodes:
                passed, cells[count] = attempt(run, count, f"{stack}-{index}-on-{count}")
                print(f"{stack}, {run.title}, on {count}: {cells[count]}", file=sys.stderr)
                failures += not passed
            name = version(stack) if index == 1 else ""
            rows.append(f"| {name} | {run.title} | {cells[1]} | {cells[2]} |")
    print("\nMiB that the device counted / MiB of payload\n", *rows, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
