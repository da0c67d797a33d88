"""Prints what `module:function` returns in a child that has this folder's services."""

import contextlib
import json
import sys
from pathlib import Path

from kvconform.config import settings
from kvconform.process.supervisor import Supervisor
from kvconform.runner.session import Session

with contextlib.closing(Supervisor()) as supervisor:
    around = settings.from_file(Path.cwd()).model_copy(update={"vllm": "0.36.0"})
    print(json.dumps(Session(around, supervisor).call(sys.argv[1])))
