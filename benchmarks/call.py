"""`call.py SUBJECT RELEASE FUNCTION JSON`: prints what a function of `in_child` returns."""

import contextlib
import json
import sys

from kvconform.config.settings import Settings
from kvconform.process.supervisor import Supervisor
from kvconform.runner.session import Session

subject, release, function, argument = sys.argv[1:]
with contextlib.closing(Supervisor()) as supervisor:
    session = Session(Settings(subject=subject, vllm=release), supervisor)
    print(json.dumps(session.call(f"in_child:{function}", json.loads(argument))))
