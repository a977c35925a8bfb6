"""Tests as users would write them. tests/suite/pytest.rs and scripts/wheel run them."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

STATE = Path("/sys/class/infiniband/softhca0/ports/1/state")


def pair(softhca, server_fault=None, client_fault=None):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    line = f"ib_write_bw -F -d softhca0 -n 200 -s 4096 -p {port}"
    softhca.start(line, fault=server_fault)
    deadline = time.monotonic() + 20
    while f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return softhca.run(f"{line} 127.0.0.1", fault=client_fault, check=False)


def test_the_process_and_its_children_have_the_device(softhca, devices_at_import):
    assert devices_at_import >= 1
    assert "softhca0" in subprocess.check_output(["ibv_devices"], text=True, timeout=20)
    assert softhca.status()["fabric"] == os.environ["SOFTHCA_FABRIC"] != "default"


@pytest.mark.parametrize("turn", [1, 2])
def test_counters_are_those_of_one_test(softhca, turn):
    assert softhca.counters()["bytes"] == 0
    assert pair(softhca).returncode == 0
    assert softhca.counters()["bytes"] == 200 * 4096


@pytest.mark.parametrize("turn", [1, 2])
def test_a_port_stays_down_until_the_test_ends(softhca, turn):
    assert "ACTIVE" in STATE.read_text()
    softhca.port_down(" SoftHCA0")
    if turn == 1:
        # Longer than an idle service waits.
        time.sleep(2.5)
    assert "DOWN" in STATE.read_text()
    assert softhca.status()["devices"][0]["state"] == "down"


def test_faults_strike_one_process(softhca):
    assert pair(softhca, client_fault="drop=0.1,seed=1").returncode == 0
    assert softhca.counters()["retransmits"] > 0


def test_explanations_come_from_children(softhca):
    assert pair(softhca, client_fault="wr=3").returncode != 0
    assert any("RDMA_WRITE" in line for line in softhca.explanations())


def test_a_cluster(softhca):
    assert softhca.run("softhca exec node2 hostname", nodes=3).stdout == "node2\n"


def test_words_stay_text(softhca):
    assert softhca.run("echo '$HOME;' `id`").stdout == "$HOME; `id`\n"
    assert softhca.run(["echo", Path("a  b")]).stdout == "a  b\n"


def test_refusals_name_their_cause(softhca):
    with pytest.raises(RuntimeError, match="there is no softhca7"):
        softhca.port_down("softhca7")
    done = softhca.run("true", fault="dorp=1", check=False, stderr=subprocess.PIPE)
    assert done.returncode != 0 and "dorp" in done.stderr
    with pytest.raises(subprocess.CalledProcessError):
        softhca.run("false")
    with pytest.raises(subprocess.TimeoutExpired):
        softhca.run("sleep 60", timeout=0.1)


def test_a_process_ends_with_its_test(request):
    started = []
    request.addfinalizer(lambda: started and started[0].wait(timeout=0))
    started.append(request.getfixturevalue("softhca").start("sleep 60"))
    assert started[0].poll() is None
