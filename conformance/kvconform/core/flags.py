"""The options of `kvconform run`, which pytest takes as `--kvconform-<option>`.

Every pytest run loads this module, so it imports nothing heavy. `Settings` checks the values.
"""

from typing import Any

DEFAULT_SECONDS = 60.0
SUBJECT_HELP = (
    "reference (default), vllm:<ConnectorName>, vllm:prefetch, vllm:uva, ascend:simple, "
    "ascend:prefetch or package.module:factory"
)

FLAGS: dict[str, dict[str, Any]] = {
    "kv-transfer-config": {
        "metavar": "JSON|@FILE",
        "help": "what you give `vllm serve`; implies a vLLM subject",
    },
    "serve": {
        "action": "append",
        "metavar": "LINE",
        "help": "a `vllm serve` command to test, which may also follow `--`; give two for a "
        "prefill and a decode engine",
    },
    "vllm": {
        "metavar": "VERSION|PATH",
        "help": "a release or `latest`, fetched once, or a folder that holds the vllm package "
        "(default: the installed one)",
    },
    "against": {
        "metavar": "VERSION|PATH",
        "help": "the code before the change: a vLLM release or folder, or a checkout of your "
        "connector; what fails there alike is shown as pre-existing, and passes",
    },
    "device": {"metavar": "NAME", "help": "sim (default), sim-npu, cuda or npu"},
    "worker": {
        "metavar": "real|fast|auto",
        "help": "auto (default) and real: vLLM's own worker and model runner, wherever they can "
        "run; fast: an imitation of them, which is blind to bugs in the runner",
    },
    "out": {"metavar": "DIR", "help": "where the report and cases go (default: kvconform-out)"},
    "strict": {"action": "store_true", "help": "fail on waste and delay too"},
    "watchdog": {"metavar": "SECONDS", "help": "how long one call may take (default: 30)"},
    "suite": {
        "action": "append",
        "metavar": "NAME",
        "help": "lifecycle, stores, queue or ring; repeatable (default: all that the subject has)",
    },
    "seconds": {
        "metavar": "N",
        "help": f"search time, all suites together (default: {DEFAULT_SECONDS:g})",
    },
    "examples": {"metavar": "N", "help": "search this many examples in all, instead of a time"},
    "seed": {"metavar": "N", "help": "the search's seed (default: 0)"},
    "search": {"metavar": "machine|walker|both", "help": "how to search (default: both)"},
    "target": {
        "action": "append",
        "metavar": "FILE:FUNCTION|TRACEBACK",
        "help": "steer the search towards that function, or those of the traceback in that file",
    },
    "exitfirst": {"action": "store_true", "help": "stop at the first failure"},
    "shard": {"metavar": "I/N", "help": "do the I-th of N parts of the work, counting from 1"},
    "no-cases": {"action": "store_true", "help": "search only"},
    "cases": {"metavar": "DIR", "help": "your regression cases (default: kvconform_cases)"},
    "corpus": {
        "metavar": "DIR",
        "help": "go on from the cases that earlier searches kept there (default: corpus in --out, "
        "unless --seed or --examples asks for a repeatable run)",
    },
    "baseline": {"metavar": "FILE", "help": "known failures (default: kvconform-baseline.yaml)"},
}

given_to_pytest: dict[str, Any] = {}
"""By the name of the setting. A machine's test has no other way to pytest's command line."""
