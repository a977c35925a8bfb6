"""Tests whose reports tests/suite/pytest.rs judges."""

import os
from pathlib import Path

from test_fixture import pair


def test_fails(softhca):
    assert pair(softhca, client_fault="wr=3").returncode == 0


def test_notes_its_fabric(devices_at_import):
    with Path("fabrics").open("a") as file:
        names = [os.environ.get(f"SOFTHCA_{name}") for name in ["FABRIC", "LOG_FILE"]]
        print(*names, devices_at_import, file=file)
