"""Run in the child."""

import dataclasses

from kvconform.cases import files
from kvconform.cases.actions import SUITES
from kvconform.search import workers


def _verdict(outcome):
    return sorted(v.rule for v in outcome.violations), outcome.refusal, outcome.inconclusive


def differences(interpreter, _):
    real = dataclasses.replace(interpreter, may_imitate=False)
    found = {"at the start of a run": workers.difference(real)}
    for path, case in files.load_folder(files.BUNDLED).items():
        if SUITES[case.suite].drives == "engine":
            theirs, ours = (_verdict(each.run(case)) for each in (real, real.fast))
            found[path.stem] = None if theirs == ours else [theirs, ours]
    return [real.worker, len(found), {name: how for name, how in found.items() if how}]
