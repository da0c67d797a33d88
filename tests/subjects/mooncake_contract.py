"""One script of calls, to be answered alike by Mooncake's real client and by the embedded one."""

import json
import os
from pathlib import Path

import torch
from embedded_network import on_the_simulator


def _script(client, device):
    memory = torch.arange(64, dtype=torch.uint8, device=device)
    base = memory.data_ptr()

    def put(keys, *pieces):
        addresses = [[base + start for start, _ in each] for each in pieces]
        sizes = [[size for _, size in each] for each in pieces]
        return client.batch_put_from_multi_buffers(keys, addresses, sizes)

    def get(keys, *pieces):
        addresses = [[base + start for start, _ in each] for each in pieces]
        sizes = [[size for _, size in each] for each in pieces]
        return client.batch_get_into_multi_buffers(keys, addresses, sizes), memory.tolist()

    return {
        "register": client.register_buffer(base, 64),
        "miss": client.batch_is_exist(["a"]),
        "put": put(["a", "b"], [(0, 4), (8, 4)], [(16, 8)]),
        "hit": client.batch_is_exist(["a", "c", "b"]),
        "get in other pieces": get(["a"], [(32, 2), (40, 6)]),
        "put again": put(["a"], [(24, 8)]),
        "the first value stays": get(["a"], [(48, 8)]),
        "a miss beside a hit": get(["c", "b"], [(0, 8)], [(56, 8)]),
        "short buffer": get(["a"], [(0, 4)]),
        "remove": client.remove_all(force=True),
        "gone": client.batch_is_exist(["a", "b"]),
        "unregister": client.unregister_buffer(base),
        "close": client.close(),
    }


def answers(interpreter, _):
    from mooncake.store import MooncakeDistributedStore

    from kvconform_adapters.vllm.mooncake import store

    master = json.loads(Path(os.environ["MOONCAKE_CONFIG_PATH"]).read_text())
    real = MooncakeDistributedStore()
    address = master["master_server_address"]
    assert real.setup("127.0.0.1", "P2PHANDSHAKE", 1 << 24, 1 << 24, "tcp", "", address) == 0
    with on_the_simulator(interpreter) as (network, device):
        embedded = _script(store.Client(store.Cluster(network)), device)
    return {"real": _script(real, "cpu"), "embedded": embedded}


def _transfers(make_engine, device):
    near, far = make_engine(), make_engine()
    started = [engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") for engine in (near, far)]
    memories = [torch.arange(start, start + 32).byte().to(device) for start in (0, 100, 200)]
    here, there, unregistered = (memory.data_ptr() for memory in memories)
    peer = f"127.0.0.1:{far.get_rpc_port()}"

    def outcome(status):
        return status == 0, [memory.tolist() for memory in memories]

    write, read = near.batch_transfer_sync_write, near.batch_transfer_sync_read
    return {
        "started": started,
        "ports differ": near.get_rpc_port() != far.get_rpc_port(),
        "register": [
            near.batch_register_memory([here], [32]),
            far.batch_register_memory([there], [32]),
        ],
        "write": outcome(write(peer, [here, here + 8], [there + 16, there], [4, 8])),
        "read": outcome(read(peer, [here + 24], [there + 8], [8])),
        "lists of unequal length": outcome(write(peer, [here], [there, there + 8], [4])),
        "to unregistered memory": outcome(write(peer, [here], [unregistered], [4])),
        "past the registered end": outcome(write(peer, [here], [there + 30], [4])),
        "unregister": [near.batch_unregister_memory([here]), far.batch_unregister_memory([there])],
    }


def transfer_answers(interpreter, _):
    from mooncake.engine import TransferEngine

    from kvconform_adapters.vllm.mooncake import transfer_engine

    with on_the_simulator(interpreter) as (network, device):
        segments = transfer_engine.Segments(network)
        embedded = _transfers(lambda: transfer_engine.TransferEngine(segments), device)
    return {"real": _transfers(TransferEngine, "cpu"), "embedded": embedded}
