"""nixl_transfer.py target|initiator HOST PORT exit|_exit: WRITEs and READs checked host memory."""

import os
import sys
from multiprocessing.connection import Client, Listener

import numpy as np
from nixl_cu12 import nixl_agent

BLOCKS, BLOCK_SIZE, ROUNDS = 16, 256 << 10, 4


def pattern(number, operation):
    random = np.random.default_rng([number, len(operation)])
    return random.integers(256, size=BLOCKS * BLOCK_SIZE, dtype=np.uint8)


def main(role, host, port):
    address = (host, int(port))
    peer = Listener(address).accept() if role == "target" else Client(address)
    agent = nixl_agent(role)
    data = np.zeros(BLOCKS * BLOCK_SIZE, np.uint8)
    registered = agent.register_memory([(data.ctypes.data, data.size, 0, "")], "DRAM")

    def swap(value):
        peer.send(value)
        return peer.recv()

    def blocks(start):
        spans = [(start + index * BLOCK_SIZE, BLOCK_SIZE, 0) for index in range(BLOCKS)]
        return agent.get_xfer_descs(spans, "DRAM")

    def transfer(operation):
        local, remote = blocks(data.ctypes.data), blocks(theirs)
        handle = agent.initialize_xfer(operation, local, remote, other, b"done")
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        assert state == "DONE", state
        handle.release()

    metadata, theirs = swap((agent.get_agent_metadata(), data.ctypes.data))
    other = agent.add_remote_agent(metadata)
    for number in range(ROUNDS):
        for operation, source in [("WRITE", "initiator"), ("READ", "target")]:
            data[:] = pattern(number, operation) if role == source else 0
            swap("ready")
            if role == "initiator":
                transfer(operation)
            else:
                while not agent.get_new_notifs():
                    pass
            assert np.array_equal(data, pattern(number, operation)), f"{operation} is wrong"
            swap("checked")
    agent.remove_remote_agent(other)
    swap("disconnected")
    agent.deregister_memory(registered)
    print(f"checked {2 * ROUNDS * data.size} bytes", flush=True)


if __name__ == "__main__":
    *arguments, ending = sys.argv[1:]
    main(*arguments)
    if ending == "_exit":
        os._exit(0)
