"""One script of calls, to be answered alike by real NIXL agents and by the embedded ones."""

import functools
import time

import torch
from embedded_network import on_the_simulator


def _until(ask):
    """Without a progress thread, a real transfer moves only while both ends are polled."""
    for _ in range(5000):
        if answer := ask():
            return answer
        time.sleep(0.002)
    raise TimeoutError


def _script(make_agent, device):
    reader, source = make_agent("reader"), make_agent("source")
    memories = [
        torch.zeros(32, dtype=torch.uint8, device=device),
        torch.arange(32).byte().to(device),
    ]
    for agent, memory in zip((reader, source), memories, strict=True):
        agent.register_memory(agent.get_reg_descs([(memory.data_ptr(), 32, 0, "")], "DRAM"))
    peer = reader.add_remote_agent(source.get_agent_metadata())
    local, remote = (
        reader.prep_xfer_dlist(
            name, reader.get_xfer_descs([(m.data_ptr() + 8 * i, 8, 0) for i in range(4)], "DRAM")
        )
        for name, m in zip(("NIXL_INIT_AGENT", peer), memories, strict=True)
    )
    notifications = []

    def heard():
        for sender, messages in source.get_new_notifs().items():
            notifications.extend((sender, message.decode()) for message in messages)
        reader.get_new_notifs()
        return notifications

    handle = reader.make_prepped_xfer("READ", local, [0, 3], remote, [2, 1], notif_msg=b"done")
    before = list(heard())
    reader.transfer(handle)
    _until(lambda: [heard(), reader.check_xfer_state(handle)][1] == "DONE")
    _until(heard)
    telemetry = reader.get_xfer_telemetry(handle)
    reader.release_xfer_handle(handle)
    reader.send_notif(peer, notif_msg=b"alive")
    _until(lambda: len(heard()) == 2)

    def refuses(call, *arguments):
        try:
            call(*arguments)
        except Exception:
            return True
        return False

    uneven = refuses(reader.make_prepped_xfer, "READ", local, [0, 1], remote, [0])
    negative = refuses(reader.make_prepped_xfer, "READ", local, [-1], remote, [0])
    beyond = reader.get_xfer_descs([(memories[0].data_ptr() + 28, 8, 0)], "DRAM")
    write = reader.make_prepped_xfer("WRITE", local, [0], remote, [0], notif_msg=b"written")
    reader.transfer(write)
    _until(lambda: [heard(), reader.check_xfer_state(write)][1] == "DONE")
    _until(lambda: len(heard()) == 3)
    return {
        "notified before the read": before,
        "notifications": notifications,
        "bytes": memories[0].tolist(),
        "counted": telemetry.totalBytes,
        "lists of unequal length": uneven,
        "a negative index": negative,
        "unregistered memory": refuses(reader.prep_xfer_dlist, "NIXL_INIT_AGENT", beyond),
        "bytes written": memories[1].tolist(),
        "knows its peer": reader.check_remote_metadata(peer),
        "once it is removed": [
            reader.remove_remote_agent(peer),
            reader.check_remote_metadata(peer),
        ],
    }


def answers(interpreter, _):
    from nixl._api import nixl_agent, nixl_agent_config

    from kvconform_adapters.vllm.nixl import agent

    config = nixl_agent_config(enable_prog_thread=False, backends=["UCX"], capture_telemetry=True)
    real = _script(lambda name: nixl_agent(name, config), "cpu")
    with on_the_simulator(interpreter) as (network, device):
        embedded = _script(functools.partial(agent.Agent, agent.Fabric(network)), device)
    return {"real": real, "embedded": embedded}
