"""Whatever works on a CUDA tensor works the same here, or makes the run inconclusive. It is never
an error for which the subject would be blamed."""

import contextlib
import copy
import inspect
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kvconform.core.missing import not_the_subjects_fault

REFUSED = object()
SAMPLES_OF_EACH_OPERATOR = 3


def on_the_simulator(simulate, program):
    """Its result on the host. The stream is held, so whatever does not wait reads garbage."""
    with simulate() as sim:
        sim.hold("compute")
        try:
            result = on_the_host(program("cuda"))
        except Exception as error:
            if not (sim.lost or not_the_subjects_fault(error)):
                raise
            return REFUSED
        finally:
            sim.release("compute")
    assert not sim.races + sim.crashes
    return REFUSED if sim.lost else result


def on_the_host(result):
    def move(value):
        if isinstance(value, torch.TypedStorage):
            value = value.untyped()
        if isinstance(value, torch.UntypedStorage):
            return value.tolist()
        return value.detach().cpu() if isinstance(value, torch.Tensor) else value

    kinds = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)
    return tree_map_only(kinds, move, result)


def assert_alike(ours, expected):
    for mine, theirs in zip(tree_leaves(ours), tree_leaves(expected), strict=True):
        if isinstance(theirs, torch.Tensor | float | complex | np.ndarray):
            torch.testing.assert_close(mine, theirs, equal_nan=True)
        elif isinstance(theirs, int | str | torch.dtype):
            assert mine == theirs


def breaches(simulate, programs, may_differ=()):
    """Of those that run on the CPU; and how many of them were not refused."""
    found, worked = {}, 0
    for name, program in programs:
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = on_the_host(program("cpu"))
            except Exception:
                continue
            try:
                if (ours := on_the_simulator(simulate, program)) is not REFUSED:
                    worked += 1
                    if name not in may_differ:
                        assert_alike(ours, expected)
            except Exception as error:
                found[name] = f"{type(error).__name__}: {error}"[:200]
    return found, worked


def pending(device):
    return torch.arange(1.0, 5.0).view(2, 2).to(device) * 2


def uses_of(make, names, arguments):
    def use(name, argument):
        def program(device):
            member = getattr(make(device), name)
            return member(*argument(device)) if callable(member) else member

        return program

    return [(name, use(name, each)) for name in names if name[0] != "_" for each in arguments]


ARGUMENTS = (lambda device: (), lambda device: (1,), lambda device: (pending(device),))
OF_THE_PLACEMENT = {"is_cuda", "is_cpu", "get_device", "type", "is_shared", "const_data_ptr"}
ADDRESSES = {"data_ptr"}
RANDOM = {"bernoulli", "multinomial"} | {
    f"{name}_"
    for name in (
        *("bernoulli", "cauchy", "exponential", "geometric"),
        *("log_normal", "normal", "random", "uniform"),
    )
}
UNINITIALISED = {"new", "new_empty", "resize_", "resize_as_"}
FAIL_ON_A_GPU_TOO = {"numpy", "pin_memory", "apply_", "map_", "map2_"}


def test_each_method_of_a_tensor(simulate):
    names = [name for name in dir(torch.Tensor) if name not in FAIL_ON_A_GPU_TOO]
    may_differ = OF_THE_PLACEMENT | ADDRESSES | RANDOM | UNINITIALISED
    found, worked = breaches(simulate, uses_of(pending, names, ARGUMENTS), may_differ)
    assert (found, worked > 500) == ({}, True)


def test_each_method_of_a_storage(simulate):
    def storage(device):
        return pending(device).untyped_storage()

    names = set(dir(torch.UntypedStorage)) - FAIL_ON_A_GPU_TOO
    arguments = (*ARGUMENTS[:2], lambda device: (storage(device),))
    uses = uses_of(storage, sorted(names), arguments)
    found, worked = breaches(simulate, uses, OF_THE_PLACEMENT | ADDRESSES)
    assert (found, worked > 30) == ({}, True)


def saved_and_loaded(tensor):
    torch.save({"kv": tensor}, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)["kv"]


def annotated(tensor):
    nvtx = torch.cuda.nvtx.range("save") if tensor.is_cuda else contextlib.nullcontext()
    with torch.profiler.record_function("save"), nvtx:
        return tensor + 1


def with_a_default_device(tensor):
    with torch.device(tensor.device):
        return torch.ones(2, 2) + torch.tensor([1.0]) + tensor


def copied_together(tensor):
    torch._foreach_copy_(hosts := [torch.empty(2, 2)], [tensor])
    return hosts[0].to(tensor.device)


class OwnArray:
    def __init__(self, tensor):
        self.owner, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


IDIOMS = {
    "torch.save": saved_and_loaded,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "deepcopy": copy.deepcopy,
    "dlpack": torch.from_dlpack,
    "capsule": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)),
    "array interface": lambda t: torch.as_tensor(OwnArray(t), device="cuda") if t.is_cuda else t,
    "annotations": annotated,
    "default device": with_a_default_device,
    "foreach": copied_together,
    "a list of elements": lambda t: torch.tensor([list(row) for row in t], device=t.device),
    "compile": lambda t: torch.compile(lambda x: x + 1)(t) if t.is_cuda else t + 1,
    "out": lambda t: torch.cat([t, t], out=t.new_empty(0)),
    "resize": lambda t: t.resize_(3, 2)[:2],
    "type": lambda t: t.type(torch.float16).type_as(t),
    "format": lambda t: t + len(f"{t[0, 1]:.1f}") + ("4." in repr(t)),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_works_and_leaves_its_result_on_the_device(simulate, name):
    def program(device):
        result = IDIOMS[name](pending(device))
        assert result.device.type == device
        return result

    assert_alike(on_the_simulator(simulate, program), program("cpu"))


@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator], ids=lambda m: m.__name__)
def test_each_function_of_the_device_module(simulate, module):
    def needs_no_argument(function):
        with contextlib.suppress(TypeError, ValueError):
            return bool(inspect.signature(function).bind())
        return False

    members = [getattr(module, name) for name in module.__all__]
    functions = [each for each in members if callable(each) and needs_no_argument(each)]
    with warnings.catch_warnings(action="ignore"):
        results = [on_the_simulator(simulate, lambda _, f=f: f()) for f in functions]
    assert sum(result is not REFUSED for result in results) > 8


def is_random(operator):
    """torch's tests seed these around the call, and the stream runs them later."""
    return "wrapper_set_seed" in getattr(getattr(operator.op, "__code__", None), "co_names", ())


@pytest.mark.slow
def test_torchs_own_operator_samples(simulate):
    from torch.testing._internal.common_methods_invocations import op_db

    def programs():
        for operator in op_db:
            if operator.has_nondeterministic_output or "empty" in operator.name:
                continue
            if operator.name == "tensor_split":  # a GPU takes its indices only from the host
                continue
            if torch.float32 not in operator.supported_dtypes("cpu"):
                continue
            samples = operator.sample_inputs("cpu", torch.float32)
            for sample, _ in zip(samples, range(SAMPLES_OF_EACH_OPERATOR), strict=False):
                yield operator.full_name, lambda device, o=operator, s=sample: run(o, s, device)

    def run(operator, sample, device):
        def move(tensor):
            is_view = tensor.layout is torch.strided and tensor.storage_offset()
            return tensor.to(device).clone() if not is_view else tensor.clone().to(device)

        arguments = (sample.input, *sample.args), sample.kwargs
        args, kwargs = tree_map_only(torch.Tensor, move, arguments)
        return operator(*args, **kwargs | ({"device": device} if "device" in kwargs else {}))

    random = {op.full_name for op in op_db if is_random(op)}
    found, worked = breaches(simulate, programs(), random)
    assert not found, "\n".join(f"{name}: {error}" for name, error in found.items())
    assert worked > 1200
