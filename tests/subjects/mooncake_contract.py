"""One script of calls, to be answered alike by Mooncake's real client and by the embedded one."""

import json
import os
from pathlib import Path

import torch

from kvconform.trace import Trace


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
    session = interpreter.device.session(Trace(), ())
    with session.running():
        embedded = _script(store.Client(store.Cluster()), session.torch_device)
    session.close()
    return {"real": _script(real, "cpu"), "embedded": embedded}
