"""The hooks of `pytest --softhca`. Without that option, none of them does anything."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from .command import SofthcaError
from .fabric import LAUNCHED, LOG_FILE, Fabric, launcher, restart
from .fixture import Softhca

NAME = "softhca-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("softhca").addoption(
        "--softhca",
        action="store_true",
        help="give the tests and their children an RDMA device, on a fabric of their own",
    )


# A wrapper, so that it comes before pytest redirects the standard streams.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, None]:
    if early_config.known_args_namespace.softhca:
        try:
            fabric = _join(early_config)
        except (SofthcaError, OSError) as error:
            raise pytest.UsageError(f"--softhca: {error}") from error
        early_config.add_cleanup(fabric.close)
        early_config.pluginmanager.register(Session(fabric), NAME)
    yield


def _join(config: pytest.Config) -> Fabric:
    if os.environ.pop(LAUNCHED, None):
        return Fabric(is_ours=True)
    is_pytest = sys.argv[0].endswith(("/pytest", "/py.test", "/pytest/__main__.py"))
    if is_pytest and list(config.invocation_params.args) == sys.argv[1:]:
        restart()
    if os.environ.get("SOFTHCA_DIR"):
        return Fabric(is_ours=False)
    raise SofthcaError(
        "a program that calls pytest.main() cannot be started again with a device; "
        "put `softhca run --` before it"
    )


class Session:
    """The hooks that are in force with the option."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self._reported = fabric.log_size()

    def pytest_report_header(self) -> str:
        # The file outlasts a crash, which no report does.
        return f"softhca: fabric {self.fabric.name}, explanations in {self.fabric.log}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        for spec in specs:
            if spec.popen:
                words = [*launcher(), f"{LOG_FILE}={self.fabric.users_log}"]
                spec.python = f"{shlex.join(words)} {spec.python or shlex.quote(sys.executable)}"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        fresh = self.fabric.read_log(self._reported)
        self._reported += len(fresh)
        item.add_report_section(call.when, "softhca", fresh.decode(errors="replace"))
        yield


@pytest.fixture
def softhca(request: pytest.FixtureRequest) -> Iterator[Softhca]:
    """Reads counters and status, takes ports down, and starts processes with faults."""
    session = request.config.pluginmanager.get_plugin(NAME)
    if not isinstance(session, Session):
        pytest.skip("needs --softhca")
    fixture = Softhca(session.fabric)
    yield fixture
    fixture._finish()
