"""Runs the rule reference's snippets in the child, on vLLM's own request and the simulator."""

import ast
import collections
import inspect
import textwrap
from unittest import mock

import torch

from kvconform import trace


def _names():
    from vllm import SamplingParams
    from vllm.v1.request import Request

    request = Request("A", [1] * 9, SamplingParams(max_tokens=1), None)
    request.block_hashes += [b"first", b"second"]
    numbers = "hit_tokens num_computed_tokens num_external_tokens index step count end"
    return {
        **dict.fromkeys(numbers.split(), 4),
        **{name: torch.cuda.Stream() for name in ("load_stream", "store_stream")},
        "self": mock.MagicMock(loaded=collections.defaultdict(torch.cuda.Event), closed=False),
        "torch": torch,
        "request": request,
        "device": torch.device("cuda", 0),
        "cache": torch.zeros(2, 2, device="cuda"),
        "host": torch.zeros(2, 2, pin_memory=True),
        "block": 0,
        "slot": 1,
        "block_size": 4,
        "shape": (2,),
        "dtype": torch.uint8,
    }


def _run(snippet):
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1

    tree = ast.parse(snippet)
    if isinstance(hook := tree.body[0], ast.FunctionDef):
        theirs = inspect.signature(getattr(KVConnectorBase_V1, hook.name)).parameters
        assert [argument.arg for argument in hook.args.args] == list(theirs)[: len(hook.args.args)]
        snippet = ast.unparse(hook.body)
    used = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    names = {name: mock.MagicMock() for name in used if name not in __builtins__} | _names()
    exec(f"def snippet():\n{textwrap.indent(snippet, '    ')}\nsnippet()", names)


def errors_of(interpreter, snippets):
    errors = {}
    for name, snippet in snippets.items():
        session = interpreter.device.session(trace.Trace(), ())
        try:
            with session.running():
                _run(snippet)
        except Exception as error:
            errors[name] = repr(error)
        session.close()
    return errors
