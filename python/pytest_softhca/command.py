"""Finds and calls the softhca command."""

from __future__ import annotations

import functools
import shutil
import subprocess
from importlib import metadata

TIMEOUT = 60


class SofthcaError(RuntimeError):
    """The command is missing, or has refused something."""


@functools.cache
def path() -> str:
    """The command that was installed with this plugin, or else the first in PATH."""
    try:
        files = metadata.files("softhca") or []
    except metadata.PackageNotFoundError:
        files = []
    own = [str(file.locate()) for file in files if file.name == "softhca"]
    for name in [*own, "softhca"]:
        if found := shutil.which(name):
            return found
    raise SofthcaError("the softhca command is not in PATH")


def call(*words: str) -> str:
    """Returns what the command prints, or raises its complaint."""
    done = subprocess.run(
        [path(), *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT,
    )
    if done.returncode != 0:
        raise SofthcaError(done.stderr.strip() or f"softhca ended with status {done.returncode}")
    return done.stdout
