"""How many of the architectures in vLLM's registry kvconform models.

    python benchmarks/architectures.py [--vllm 0.36.0] [--shard I/N] [--only RE]

Each architecture for which transformers has a default config is read as `[model] config` would be.
It is *refused* if kvconform says why it cannot model it. Otherwise a prompt is stored and loaded on
OffloadingConnector with that layout. It is *wrong* if the round trip does not pass, or if the
engine's cache groups differ from those of the real model in anything but their scale.
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.runner.session import Session
from kvconform_adapters.vllm.releases import NEWEST_TESTED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default=NEWEST_TESTED)
    parser.add_argument("--shard", default="1/1")
    parser.add_argument("--only", default="", help="a pattern for the architectures")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])
    (index, shards), results = Settings(shard=arguments.shard).shard, Counter()
    with tempfile.TemporaryDirectory() as out, contextlib.closing(Supervisor()) as supervisor:
        options = {"vllm": arguments.vllm, "out": Path(out), "watchdog": 600}
        session = Session(Settings(subject="vllm:OffloadingConnector", **options), supervisor)
        configs = session.call("default_configs:write", out)
        for name in [name for name in configs if re.search(arguments.only, name)][
            index - 1 :: shards
        ]:
            result, remark = session.call("default_configs:judge", configs[name])
            results[result] += 1
            print(f"| {name} | {result} | {remark} |", flush=True)
    print(f"Of {results.total()} architectures: {dict(results)}")


if __name__ == "__main__":
    main()
