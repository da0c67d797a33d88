"""Runs in the subject's process, and says whether a mutant makes any example go differently.

It compares all that the connector answers and does on the device, and asks no rule.
"""

import dataclasses
import functools
import gc
import os
import signal
from pathlib import Path
from types import CodeType, FunctionType

from kvconform import trace
from kvconform.coverage import probes
from kvconform.search.fuzzer import Fuzzer
from mutations import Mutant

_EXAMPLES = {"lifecycle": 200, "stores": 40, "queue": 20}
_MOST_TRIED = 30
_SECONDS = 20
_recorded = {}
"""For each subject, its examples with what happened in each, and the lines that it ran."""


def _happenings(interpreter, case):
    seen = []

    def note(event):
        match event:
            case trace.LookedUp() | trace.Granted() | trace.Finished() | trace.Forwarded():
                seen.append(repr([v for k, v in vars(event).items() if k != "site"]))
            case trace.Reported():
                seen.append((sorted(event.received), sorted(event.sent), sorted(event.failed)))
            case trace.Stored() | trace.Loaded():
                seen.append((type(event).__name__, event.block))
            case trace.Waited() | trace.StepEnded() | trace.WrongKV() | trace.Crashed():
                seen.append(type(event).__name__)

    def watch(example):
        example.bench.trace.listen_to_all(note)

    outcome = dataclasses.replace(interpreter, watch=watch).run_once(case)
    return seen, bool(outcome.refusal), bool(outcome.inconclusive)


def _record(interpreter):
    for suite, count in _EXAMPLES.items():
        cases = []
        Fuzzer(interpreter, suite, 12345).run(
            lambda outcome, cases=cases, count=count: (
                cases.append(outcome.case) or len(cases) < count
            )
        )
        for case in cases:
            probes.start_afresh()
            happenings = _happenings(interpreter, case)
            lines = {
                (path, probe.label)
                for path, module in probes.measured.items()
                for probe, was_reached in zip(module.probes, module.reached, strict=True)
                if was_reached and probe.kind == "line"
            }
            yield case, happenings, lines


def _code_objects(code):
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield inner
        yield from _code_objects(inner)


def _put_in(mutant, file):
    module = compile(mutant.applied_to(file.read_text()), str(file), "exec")
    changed = {(c.co_qualname, c.co_firstlineno): c for c in _code_objects(module)}
    gc.unfreeze()
    for function in (each for each in gc.get_objects() if type(each) is FunctionType):
        code = function.__code__
        if (code.co_filename, code.co_qualname) == (str(file), mutant.function):
            function.__code__ = changed[code.co_qualname, code.co_firstlineno]


def _first_to_differ(interpreter, examples, prepare=lambda: None):
    """Its number from 1 on, or 0. In a fork, so that nothing of a mutant stays, and it may hang."""
    # vLLM keeps its host buffers out of a fork. One that was collected there would unmap whatever
    # had taken its address since.
    gc.collect()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            prepare()
            for case, before in examples:
                signal.alarm(_SECONDS)
                if _happenings(interpreter, case) != before:
                    break
                os.write(writer, b".")
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader, "rb") as alike:
        return (len(alike.read()) + 1) % (len(examples) + 1)


def of_a_mutant(interpreter, argument):
    root, mutant = Path(argument[0]), Mutant(*argument[1])
    if (subject := interpreter.subject.name) not in _recorded:
        _recorded[subject] = list(_record(interpreter))
    line = mutant.path, mutant.statement_line
    examples = [(case, before) for case, before, lines in _recorded[subject] if line in lines]
    if not examples:
        return "not reached"
    del examples[_MOST_TRIED:]
    put_in = functools.partial(_put_in, mutant, root / mutant.path)
    while number := _first_to_differ(interpreter, examples, put_in):
        # Some examples vary by themselves, so the difference must come back, and need the mutant.
        so_far = examples[:number]
        comes_back = _first_to_differ(interpreter, so_far, put_in) == number
        if comes_back and not _first_to_differ(interpreter, so_far):
            return "differs"
        del examples[number - 1]
    return "no difference seen" if examples else "no example repeats"
