"""What lies beneath `HF3FSKVConnector`: 3FS's user-space I/O, here on an ordinary file, the C++
extension that copies between the device and shared memory, and the HTTP between the connector and
vLLM's own metadata server.

The connector asks port 18000 whatever its config says, and a server in service may be there.
"""

import contextlib
import functools
import importlib.util
import io
import os
import sys
from collections.abc import Coroutine, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import torch

from kvconform.protocols import Bench
from kvconform.sim.libraries import Library
from kvconform.sim.shim import returning
from kvconform_adapters.vllm import seams


class _Ring:
    def __init__(self, *settings: Any, **more: Any) -> None:
        self._prepared: list[tuple[Any, ...]] = []

    def prepare(self, vector: Any, is_read: bool, file: int, offset: int) -> None:
        self._prepared.append((*vector, is_read, file, offset))

    def submit(self) -> "_Ring":
        return self

    def wait(self, min_results: int) -> list[Any]:
        prepared, self._prepared = self._prepared, []
        return [
            SimpleNamespace(
                result=(os.preadv if is_read else os.pwritev)(file, [shm.buf[part]], at)
            )
            for part, shm, is_read, file, at in prepared
        ]


class _Vector:
    def __init__(self, shared_memory: Any, mount_point: str) -> None:
        self._shared_memory = shared_memory

    def __getitem__(self, part: slice) -> tuple[slice, Any]:
        return part, self._shared_memory


def _beside_their_bytes(tensors: list[torch.Tensor], packed: torch.Tensor) -> Iterator[Any]:
    sizes = [tensor.nbytes for tensor in tensors]
    flat = (tensor.view(-1).view(torch.uint8) for tensor in tensors)
    return zip(flat, packed[: sum(sizes)].split(sizes), strict=True)


def _read_shm(shm: torch.Tensor, pinned: torch.Tensor, tensors: Any, stream: int) -> None:
    pinned.copy_(shm)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        for on_device, on_host in _beside_their_bytes(tensors, pinned):
            on_device.copy_(on_host, non_blocking=True)
        torch.cuda.current_stream().synchronize()


def _write_shm(tensors: Any, shm: torch.Tensor, pinned: torch.Tensor, stream: int) -> None:
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        for on_device, on_host in _beside_their_bytes(tensors, pinned):
            on_host.copy_(on_device, non_blocking=True)
        torch.cuda.current_stream().synchronize()
    shm.copy_(pinned)


def install() -> None:
    """Call before the connector is imported, or it settles for vLLM's mock of its client."""
    if importlib.util.find_spec("hf3fs_fuse"):
        return
    needless = ("register_fd", "deregister_fd", "extract_mount_point")
    functions = dict.fromkeys(needless, returning(None))
    library = Library("hf3fs_fuse.io", make_ioring=_Ring, make_iovec=_Vector, **functions)
    sys.modules.update({"hf3fs_fuse": Library("hf3fs_fuse", io=library), library.__name__: library})


def _result_of(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """The server's handlers wait only for a request's body, which is there."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value
    raise RuntimeError("a handler of the metadata server waited")


def _answer(server: Any, request: Any, **options: Any) -> Any:
    import fastapi
    import requests

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": request.body}

    path = urlsplit(request.url).path
    route = next(route for route in server.app.routes if route.path_regex.match(path))
    numbers = {key: int(text) for key, text in route.path_regex.match(path).groupdict().items()}
    received = fastapi.Request({"type": "http", "headers": []}, receive)
    try:
        answer = _result_of(route.endpoint(**numbers, request=received))
    except fastapi.HTTPException as error:
        answer = fastapi.Response(error.detail, error.status_code)
    response = requests.Response()
    response.status_code, response.raw = answer.status_code, io.BytesIO(answer.body)
    return response


@contextlib.contextmanager
def embedded(bench: Bench) -> Iterator[None]:
    """A connector that is built in this scope reaches this example's server, by no socket."""
    from vllm.distributed.kv_transfer.kv_connector.v1.hf3fs.hf3fs_metadata_server import (
        Hf3fsMetadataServer,
    )

    module = seams.module_of(Hf3fsMetadataServer)
    if "hf3fs" not in bench.kept:
        bench.kept["hf3fs"] = Hf3fsMetadataServer()
    adapter = mock.NonCallableMock(send=functools.partial(_answer, bench.kept["hf3fs"]))
    extension = Library("hf3fs_utils", read_shm=_read_shm, write_shm=_write_shm)
    # It closes its files only as the process exits, and would take over the process's signals.
    with (
        mock.patch.object(module, "HTTPAdapter", lambda **retries: adapter),
        mock.patch.multiple("torch.utils.cpp_extension", CUDA_HOME="", load=returning(extension)),
        mock.patch("atexit.register", bench.cleanup.callback),
        mock.patch("signal.signal"),
    ):
        yield
