"""Connectors in the styles that people write. Each is correct, and has one fault if its extra
config says `faulty`."""

import contextlib
import ctypes
import hashlib
import io
import os
import queue
import threading
from pathlib import Path

import torch
from toy_connectors import Moves, NeverLoads

SEES_A_GPU_ON_IMPORT = torch.cuda.is_available() and torch.version.cuda is not None


class OnDisk(NeverLoads):
    """Each whole block of a prompt's first chunk is a file. Copies block."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        extra = vllm_config.kv_transfer_config.kv_connector_extra_config
        self.folder, self.faulty = Path(extra["folder"]), extra.get("faulty", False)
        self.size, self.moves, self.asked = vllm_config.cache_config.block_size, Moves(), {}
        model = repr((vllm_config.model_config.model, vllm_config.model_config.dtype))
        self.model = hashlib.sha1(model.encode()).hexdigest()[:8]

    def keys_of(self, request):
        return request.block_hashes

    def may_load(self, request):
        return not request.sampling_params.skip_reading_prefix_cache

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        keys = self.keys_of(request)[: (request.num_prompt_tokens - 1) // self.size]
        paths = [self.folder / f"{self.model}-{key.hex()}" for key in keys]
        first = num_computed_tokens // self.size
        self.asked[request.request_id] = paths, first
        found = [path.exists() for path in paths[first:]] * self.may_load(request)
        return [*found, False].index(False) * self.size, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        paths, first = self.asked[request.request_id]
        pairs = list(zip(paths, blocks.get_block_ids()[0], strict=False))
        self.moves.loads += pairs[first : first + num_external_tokens // self.size]

    def build_connector_meta(self, scheduler_output):
        for new in scheduler_output.scheduled_new_reqs:
            end = new.num_computed_tokens + scheduler_output.num_scheduled_tokens[new.req_id]
            paths = self.asked[new.req_id][0][: end // self.size]
            pairs = zip(paths, new.block_ids[0], strict=False)
            self.moves.saves += [(path, block) for path, block in pairs if not path.exists()]
        moves, self.moves = self.moves, Moves()
        return moves

    def request_finished(self, request, block_ids):
        self.asked.pop(request.request_id, None)
        return False, None

    def register_kv_caches(self, kv_caches):
        self.caches, self.side = list(kv_caches.values()), torch.cuda.Stream()
        self.like = {"size": (len(self.caches), *self.caches[0][0].shape)}
        self.like["dtype"] = self.caches[0].dtype

    def start_load_kv(self, forward_context, **kwargs):
        for path, block in self._get_connector_metadata().loads:
            self.unpack(self.to_device(path.read_bytes()), block)

    def wait_for_save(self):
        for path, block in self._get_connector_metadata().saves:
            self.publish(path, self.to_bytes(self.pack(block)))

    def pack(self, block):
        return torch.stack([cache[block] for cache in self.caches])

    def unpack(self, pages, block):
        for layer, cache in enumerate(self.caches):
            cache[block] = pages[layer]

    def publish(self, path, data):
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(data)
        unfinished.rename(path)

    def to_bytes(self, pages):
        return as_bytes(pages.cpu())

    def on_the_host(self, data, dtype=None):
        flat = torch.frombuffer(bytearray(data), dtype=dtype or self.like["dtype"])
        return flat.view(self.like["size"])

    def to_device(self, data):
        return self.on_the_host(data).cuda()


def as_bytes(host):
    return bytes(host.flatten().view(torch.uint8).numpy())


class StagesLoads(OnDisk):
    """Faulty: no `record_stream`."""

    def to_device(self, data):
        with torch.cuda.stream(self.side):
            staged = self.on_the_host(data).pin_memory().cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(self.side)
        if not self.faulty:
            staged.record_stream(torch.cuda.current_stream())
        return staged


class SavesAStepLater(OnDisk):
    """Faulty: no `record_stream`, and the model's next pass gets the memory."""

    pending = ()

    def wait_for_save(self):
        self.side.synchronize()
        for path, host in self.pending:
            self.publish(path, as_bytes(host))
        saves = self._get_connector_metadata().saves
        staged = [self.pack(block) for _, block in saves]
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            hosts = [pages.to("cpu", non_blocking=True) for pages in staged]
        for pages in staged * (not self.faulty):
            pages.record_stream(self.side)
        self.pending = list(zip((path for path, _ in saves), hosts, strict=True))


class CopiesByCtypes(OnDisk):
    """Faulty: it drops a pinned buffer under a copy that torch knows nothing of."""

    runtime = ctypes.CDLL("libcudart.so")

    def to_device(self, data):
        pinned, pages = self.on_the_host(data).pin_memory(), torch.empty(**self.like, device="cuda")
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        ends = ctypes.c_void_p(pages.data_ptr()), ctypes.c_void_p(pinned.data_ptr())
        assert self.runtime.cudaMemcpyAsync(*ends, pinned.nbytes, 1, stream) == 0
        if not self.faulty:
            self.runtime.cudaStreamSynchronize(stream)
        return pages


class CopiesByBindings(OnDisk):
    """Faulty: its own stream does not wait for compute."""

    def to_bytes(self, pages):
        from cuda.bindings import runtime

        _, stream = runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)
        _, computed = runtime.cudaEventCreateWithFlags(runtime.cudaEventDisableTiming)
        _, host = runtime.cudaMallocHost(pages.nbytes)
        runtime.cudaEventRecord(computed, torch.cuda.current_stream().cuda_stream)
        if not self.faulty:
            runtime.cudaStreamWaitEvent(stream, computed, 0)
        to_host = runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
        [status] = runtime.cudaMemcpyAsync(host, pages.data_ptr(), pages.nbytes, to_host, stream)
        assert status == runtime.cudaError_t.cudaSuccess
        runtime.cudaStreamSynchronize(stream)
        return ctypes.string_at(host, pages.nbytes)


class ReadsThroughNumpy(OnDisk):
    """Faulty: it does not wait for the copy."""

    def to_bytes(self, pages):
        host = pages.to("cpu", non_blocking=True)
        if not self.faulty:
            torch.cuda.current_stream().synchronize()
        return as_bytes(host)


class HasAnOperator(OnDisk):
    """Faulty: it does not wait for the operator."""

    def to_bytes(self, pages):
        host = torch.empty(**self.like, pin_memory=True)
        torch.ops.everyday.to_host(host, pages)
        if not self.faulty:
            torch.cuda.current_stream().synchronize()
        return as_bytes(host.clone())


def twin_of_to_host(host, pages):
    host.copy_(pages, non_blocking=True)


class Serialises(OnDisk):
    """In float32, and only if it saw a GPU. Faulty: the layers come back reversed."""

    def to_bytes(self, pages):
        assert SEES_A_GPU_ON_IMPORT and pages.isfinite().all()
        with torch.cuda.nvtx.range("save"):
            torch.save(pages.float(), file := io.BytesIO())
        return file.getvalue()

    def to_device(self, data):
        pages = torch.load(io.BytesIO(data)).to(self.like["dtype"])
        return pages.flip(0) if self.faulty else pages


class Quantises(OnDisk):
    """To int8, with a scale for each token. Faulty: each token gets its neighbour's scale."""

    def to_bytes(self, pages):
        scales = pages.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
        torch.save([(pages / scales).round().char().cpu(), scales.cpu()], file := io.BytesIO())
        return file.getvalue()

    def to_device(self, data):
        levels, scales = torch.load(io.BytesIO(data))
        return (levels * scales.roll(int(self.faulty))).to("cuda", self.like["dtype"])


class WritesInTheBackground(OnDisk):
    """Faulty: under the name that lookups ask for."""

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self.jobs = queue.Queue()
        self.writer = threading.Thread(target=self.write_all)
        self.writer.start()

    def write_all(self):
        for path, data in iter(self.jobs.get, None):
            (Path.write_bytes if self.faulty else super().publish)(path, data)

    def publish(self, path, data):
        self.jobs.put((path, data))

    def shutdown(self):
        if hasattr(self, "writer"):
            self.jobs.put(None)
            self.writer.join()


class CountsItsJobs(WritesInTheBackground):
    """Faulty: both threads change the count without the lock, and it never returns to zero."""

    unfinished = 0

    def register_kv_caches(self, kv_caches):
        self.lock = threading.Lock()
        super().register_kv_caches(kv_caches)

    def count(self, change):
        with threading.Lock() if self.faulty else self.lock:
            self.unfinished = sum([self.unfinished, change])

    def write_all(self):
        for job in iter(self.jobs.get, None):
            OnDisk.publish(self, *job)
            self.count(-1)

    def publish(self, path, data):
        super().publish(path, data)
        self.count(1)

    def shutdown(self):
        super().shutdown()
        assert self.unfinished == 0


class MakesItsOwnKeys(OnDisk):
    """Faulty: they leave out the images."""

    def keys_of(self, request):
        images = [feature.identifier for feature in request.mm_features or ()] * (not self.faulty)
        tenant = request.cache_salt, request.lora_request and request.lora_request.lora_name, images
        ends = range(self.size, request.num_prompt_tokens + 1, self.size)
        texts = (repr((tenant, request.prompt_token_ids[:end])) for end in ends)
        return [hashlib.sha1(text.encode()).digest() for text in texts]


class HandsOver(OnDisk):
    """Loads only on a decode engine. Faulty: into the blocks in reverse."""

    def may_load(self, request):
        return "prefilled" in (request.kv_transfer_params or {})

    def request_finished(self, request, block_ids):
        super().request_finished(request, block_ids)
        is_prefill = (request.kv_transfer_params or {}).get("do_remote_decode")
        return False, {"prefilled": True} if is_prefill else None

    def start_load_kv(self, forward_context, **kwargs):
        loads = self._get_connector_metadata().loads
        for (path, _), (_, block) in zip(loads, loads[:: -1 if self.faulty else 1], strict=True):
            self.unpack(self.to_device(path.read_bytes()), block)


class KeepsItsFirstPageSize(OnDisk):
    """Faulty: it unpacks only the first 16 tokens of a block."""

    server = {}  # noqa: RUF012

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        size = self.caches[0][0].nbytes
        if self.server.setdefault("page", size) != size:
            raise RuntimeError("the server has pages of another size")

    def unpack(self, pages, block):
        if self.faulty:
            pages[:, :, 16:] = 0
        super().unpack(pages, block)


class WaitsByLayer(OnDisk):
    """Faulty: it does not ask for piecewise graphs, so a replayed step skips its waits."""

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config):
        return not extra_config.get("faulty")

    def start_load_kv(self, forward_context, **kwargs):
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            super().start_load_kv(forward_context)

    def wait_for_layer_load(self, layer_name):
        torch.cuda.current_stream().wait_stream(self.side)


# These always have their fault, which only one storage feature brings out.


class KeysWithoutTheModel(OnDisk):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.model = "any"


class KeepsFinishedRequests(OnDisk):
    def request_finished(self, request, block_ids):
        return False, None


class QuotesItsConfig(OnDisk):
    def unpack(self, pages, block):
        extra = self._vllm_config.kv_transfer_config.kv_connector_extra_config
        if extra["password"] == "hunter2":
            print("my config is", extra, os.environ.get("STORE_TOKEN"))
            raise KeyError(extra, os.environ.get("STORE_TOKEN"))
        super().unpack(pages, block)


class KeysByRank(OnDisk):
    """Each rank has files of its own. Faulty: the number of ranks is not in their names."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.model += "" if self.faulty else f"-{vllm_config.parallel_config.world_size}"

    def register_kv_caches(self, kv_caches):
        from vllm.distributed import get_tensor_model_parallel_rank

        super().register_kv_caches(kv_caches)
        self.suffix = "+" * get_tensor_model_parallel_rank()

    def bind_connector_metadata(self, moves):
        own = Moves()
        own.loads = [(path.with_name(path.name + self.suffix), b) for path, b in moves.loads]
        own.saves = [(path.with_name(path.name + self.suffix), b) for path, b in moves.saves]
        super().bind_connector_metadata(own)


class RaisesOnALoad(OnDisk):
    def unpack(self, pages, block):
        raise KeyError(block)


class IgnoresAFailedRead(OnDisk):
    def start_load_kv(self, forward_context, **kwargs):
        with contextlib.suppress(OSError):
            super().start_load_kv(forward_context)


class SwapsItsLayers(OnDisk):
    def unpack(self, pages, block):
        super().unpack(pages.flip(0), block)
