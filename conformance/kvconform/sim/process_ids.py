"""Two engines share this process, but a connector may name its temporary files by process id."""

import os
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from kvconform.core import source
from kvconform.sim.simulation import local

_real_id = os.getpid
_BEYOND_ALL_IDS = 1 << 22


def _of_this_engine() -> int:
    if local.simulation and not source.is_called_by_a_library() and source.is_for_an_own_package():
        return _real_id() + _BEYOND_ALL_IDS * local.simulation.scheduler.current.engine_number
    return _real_id()


def one_for_each_engine() -> AbstractContextManager[Any]:
    return mock.patch.object(os, "getpid", _of_this_engine)
