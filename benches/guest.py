"""Runs the benchmark inside the tests' Soft-RoCE guest, which has no way out but this checkout."""

import shlex
import subprocess
import sys

from programs import TARGET, BenchError

CHECKOUT = TARGET.parent
SCRIPT = "target/benches/in-guest"
SUCCEEDED = "the benchmark has ended"
TIMEOUT_S = 1800


def run_in_guest(arguments: list[str]) -> None:
    subprocess.run([CHECKOUT / "scripts/get-soft-roce"], check=True)
    command = ["python3", "-B", "benches/main.py", "--in-guest", *arguments, "--cpus", "0", "1"]
    (CHECKOUT / SCRIPT).write_text(f"PYTHONUTF8=1 {shlex.join(command)} && echo {SUCCEEDED}\n")

    settings = f"IPV4=192.0.2.2 IPV6=2001:db8::2 MTU=4200 SCRIPT={SCRIPT}"
    boot = ["tests/soft_roce/boot", str(TARGET / "soft-roce"), settings, "-smp", "2"]
    boot += ["-netdev", "user,id=wire,restrict=on"]
    boot += ["-virtfs", "local,path=.,mount_tag=checkout,security_model=none"]
    succeeded = False
    with subprocess.Popen(
        ["timeout", "--foreground", str(TIMEOUT_S), *boot],
        cwd=CHECKOUT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as guest:
        for line in guest.stdout or []:
            succeeded |= line.strip() == SUCCEEDED
            if not succeeded:
                sys.stdout.write(line)
    if not succeeded:
        raise BenchError("the guest did not finish")
