"""Tries a connector out, to learn which set-ups it starts with and how long a hit must be.

Only a refusal to start narrows the search. A set-up that starts and then goes wrong stays in.
"""

import dataclasses
import itertools
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from pydantic import ValidationError

from kvconform.cases.actions import Reset, Step
from kvconform.cases.format import Case
from kvconform.core.features import FEATURES, Feature, Trait, capabilities_for, capabilities_with
from kvconform.core.setups import EngineSetup
from kvconform.core.space import Space
from kvconform.harness.interpreter import Interpreter
from kvconform.harness.outcome import Outcome
from kvconform.harness.support import resolve_setup
from kvconform.protocols import NOT_FOR_A_PAIR, Subject
from kvconform.rules.checker import Place

_BLOCK_SIZES = (16, 32, 64, 128, 256)
_SMALL_SIZES = (4, 8, 16, 32)
_SPANS = (16, 32, 64, 128, 256, 512, 1024, 2048)
_SERVING_SHAPE = {"kv_heads": 2, "head_size": 64}


@dataclass
class Probed:
    subject: Subject
    notes: list[str] = field(default_factory=list)
    out_of_reach: str | None = None
    """Why not even the plainest example can be judged."""
    logged_errors: list[str] = field(default_factory=list)
    other_block_sizes: list[int] = field(default_factory=list)
    refused: list[Case] = field(default_factory=list)
    corrupting: list[Case] = field(default_factory=list)
    has_loaded: bool = False


def round_trip(space: Space, tokens: int, **changes: Any) -> Case:
    """A case with one prompt, which the audit then drops from the GPU and requests again."""
    room = {"max_model_len": tokens + 64, "token_budget": tokens + 64}
    return Case.model_validate(
        {
            "format": 1,
            "title": "A prompt is stored, and then hit",
            "suite": "stores",
            "setup": space.defaults() | room | changes,
            "actions": [{"submit": {"request": "A", "tokens": tokens + 1, "max_tokens": 3}}],
        }
    )


def _preempted(space: Space) -> Case:
    """Two requests that start side by side, in a pool that holds only one of them at its end."""
    tokens = 2 * max(space.span, *space.block_sizes, _SPANS[0])
    case = round_trip(space, tokens, max_model_len=4 * tokens, spare_blocks=0)
    first = case.actions[0].model_copy(update={"max_tokens": 2 * tokens})
    return case.model_copy(update={"actions": (first, first.model_copy(update={"request": "B"}))})


def asked_twice(subject: Subject) -> Case:
    """A round trip for the doctor. Some connectors hit only the very same prompt, and only if it
    goes on for two tokens past a block."""
    space = subject.space
    if "on_preemption" in subject.options.get("store_trigger", ())[:1]:
        return _preempted(space)
    case = round_trip(space, max(space.span, _SPANS[0]) + 1)
    again = case.actions[0].model_copy(update={"request": "B", "prefix": "A"})
    return case.model_copy(update={"actions": (*case.actions, Step(times=40), Reset(), again)})


def _shared_by_two(space: Space) -> Case:
    """The second engine stores a prompt, and the audit asks the first for it."""
    case = round_trip(space, max(space.span, _SPANS[0]), engines=2)
    return case.model_copy(update={"actions": (case.actions[0].model_copy(update={"engine": 1}),)})


class _Prober:
    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self._given = self.space = interpreter.subject.space
        self.capabilities = set(interpreter.subject.capabilities)
        self.notes: list[str] = []
        self.other_block_sizes: list[int] = []
        self.refused: dict[str, Case] = {}
        """The first case for each reason."""
        self.corrupting: dict[Place, Case] = {}

    def _run(self, case: Case, interpreter: Interpreter | None = None) -> Outcome:
        outcome = (interpreter or self.interpreter).run(case)
        if outcome.has_wrong_data:
            self.corrupting.setdefault(outcome.violations[-1].place, case)
        return outcome

    def _start(self, space: Space, **changes: Any) -> Outcome:
        case = round_trip(space, _SPANS[0], **changes)
        outcome = self.interpreter.start(case).finish(audit=False)
        if outcome.refusal:
            # In full, since what is learnt here changes the defaults.
            setup = resolve_setup(self.interpreter.subject, case.suite, case.setup).model_dump()
            setup["groups"] = case.setup.get("groups", [{"block_size": _SMALL_SIZES[0]}])
            self.refused.setdefault(outcome.refusal, case.model_copy(update={"setup": setup}))
        return outcome

    def _with(self, **fixed: Any) -> Space:
        return dataclasses.replace(self.space, fixed={**fixed, **self.space.fixed})

    def find_a_start(self) -> Outcome:
        """Move to the first set-up that it takes, and return how the last one tried went."""
        first = self._start(self.space)
        if not first.refusal or first.inconclusive:
            return first
        sizes = [self._given.block_sizes] + [(size,) for size in _BLOCK_SIZES] * (
            not self._given.block_sizes
        )
        shapes: list[dict[str, Any]] = [{}, _SERVING_SHAPE]
        shapes += [{"multimodal": True}] if "multimodal" in self.capabilities else []
        for size, shape, policy in itertools.product(
            sizes, shapes, ({}, {"on_load_failure": "fail"})
        ):
            space = dataclasses.replace(self._with(**shape, **policy), block_sizes=size)
            if not (outcome := self._start(space)).refusal:
                self.space = space
                needs = {**({"block_size": size[0]} if size else {}), **shape, **policy}
                needs_text = ", ".join(f"{key} {value}" for key, value in needs.items())
                self.notes.append(f"only set-ups with {needs_text} were tried: {first.refusal}")
                return outcome
        return first

    def learn_whether_pages_may_change(self) -> None:
        """Fixes the page size if the connector's server accepts only the first size that it
        sees."""
        setup = EngineSetup(**self.space.defaults())
        size = setup.largest_block
        for changes in (
            {"groups": self.space.groups_with(2 * size)},
            {"head_size": 2 * setup.head_size},
        ):
            outcome = self._start(self.space, **changes)
            if not (cause := outcome.refusal or outcome.inconclusive):
                return
        if not self._given.block_sizes:
            self.other_block_sizes = [n for n in _SMALL_SIZES if n > size] or [2 * size]
            self.notes.append(f"each block size got a fresh process and services, since {cause}")
        self.space = self._with(kv_heads=setup.kv_heads, head_size=setup.head_size, mla=setup.mla)
        self.space = dataclasses.replace(self.space, block_sizes=(size,))
        self.capabilities -= capabilities_with(Trait.CHANGES_PAGE_SIZE) - capabilities_for(setup)
        self.capabilities -= set() if setup.mla else {"context-parallel"}

    def leave_out_what_is_refused(self) -> None:
        for feature in FEATURES.values():
            # Two engines get a round trip of their own.
            is_declared = feature.capability in self.capabilities - {"engines"}
            if is_declared or Trait.PROBED in feature.traits:
                self._try(feature)
        size = self.space.block_sizes[0] if self.space.block_sizes else _SMALL_SIZES[0]
        if not self.space.block_sizes:
            sizes = [
                n
                for n in _SMALL_SIZES
                if not self._refuses(f"block size {n}", groups=self.space.groups_with(n))
            ]
            can_mix = "hybrid" in self.capabilities and len(sizes) > 1 and not self.space.model
            mixed = [{"block_size": 2 * size}, {"block_size": size, "window": 512}]
            if can_mix and self._refuses("unequal block sizes", groups=mixed):
                sizes = [size]
            if sizes != list(_SMALL_SIZES):
                self.space = dataclasses.replace(self.space, block_sizes=tuple(sizes))

    def _try(self, feature: Feature) -> None:
        usual = self.space.defaults()
        if feature.is_on(usual) or feature.name in self.space.fixed:
            return
        setup = feature.added_to(usual, itemgetter(0), {})
        setup |= {"groups": usual["groups"]} if self.space.model else {}
        is_left_out = not self.space.left_out.isdisjoint([feature.name, *feature.requires])
        required = {FEATURES[name].capability for name in feature.requires}
        what = feature.capability or f"{feature.name} {setup[feature.name]}"
        if is_left_out or required - self.capabilities or self._refuses(what, **setup):
            if feature.capability:
                self.capabilities.remove(feature.capability)
            elif not is_left_out:
                default = EngineSetup.model_fields[feature.name].default
                self.space = self._with(**{feature.name: default})

    def _refuses(self, what: str, **changes: Any) -> bool:
        try:
            refusal = self._start(self.space, **changes).refusal
        except ValidationError:  # it does not go with the settings' model
            return True
        if refusal:
            self.notes.append(f"left out, since the subject does not start with {what}: {refusal}")
        return bool(refusal)

    def find_the_span(self) -> Outcome:
        for span in _SPANS:
            outcome = self._run(round_trip(self.space, span))
            if outcome.stats["loads"] and span > _SPANS[0]:
                self.space = dataclasses.replace(self.space, span=span)
                self.notes.append(f"prompts were lengthened: no hit came below {span} tokens")
                if span >= 128 and not self.space.block_sizes:
                    self.space = dataclasses.replace(self.space, block_sizes=(16,))  # for speed
            if outcome.stats["loads"] or outcome.inconclusive or outcome.failed:
                break
        return outcome

    def try_as_a_pair(self) -> Outcome | None:
        """Runs the connector as a P/D pair, after a single engine has never hit."""
        pair = dataclasses.replace(self.interpreter, subject=self.interpreter.subject.as_a_pair())
        outcome = self._run(round_trip(self.space, _SPANS[1]), pair)
        if not outcome.stats["loads"]:
            return None
        self.interpreter = pair
        self.capabilities.add("prefill-decode")
        self.capabilities -= NOT_FOR_A_PAIR
        self.notes.append("it ran as a prefill and a decode engine, since one engine never hit")
        return outcome

    def learn_whether_engines_may_share(self) -> None:
        """Leaves two engines out if they crash or hang, because nothing obliges a connector to let
        them share a process. Wrong data is still a bug."""
        outcome = self._run(_shared_by_two(self.space))
        does_not_work = outcome.failed or outcome.inconclusive or not outcome.stats["loads"]
        if does_not_work and not outcome.has_wrong_data:
            self.capabilities.remove("engines")
            failure = [violation.message for violation in outcome.violations if outcome.failed]
            cause = outcome.refusal or outcome.inconclusive or "".join(failure[-1:]) or "no hit"
            self.notes.append(
                "two engines over one store were not tested, since a first try with two gave: "
                + cause.partition("\n")[0]
            )

    def learn_whether_salts_may_repeat(self) -> None:
        """Lets examples reuse prompts if one goes the same way twice, as with a fresh folder."""
        salts = self.interpreter.salts
        first = self._run(round_trip(self.space, self.space.span or _SPANS[0]))
        salts.may_repeat = True
        again = self.interpreter.run_once(first.case)
        is_alike = again.stats == first.stats and again.violations == first.violations
        salts.may_repeat = is_alike and not (again.met_earlier_state or first.failed)


def _why_ranks_cannot_be_judged(interpreter: Interpreter) -> str | None:
    """Gives a reason if the connector works with one rank but not with several. Ranks share a
    process here, so state in a module looks like a bug that a server never has."""
    space, tokens = interpreter.subject.space, _SPANS[-3]
    together = interpreter.run(round_trip(space, tokens))
    one_rank = {"ranks": 1, "stages": 1, "head_replicas": 1, "context_parallel": False}
    if not together.failed or interpreter.run(round_trip(space, tokens, **one_rank)).failed:
        return None
    return (
        "a prompt is stored and loaded with one rank, but not with the line's ranks: "
        f"{together.violations[-1].message}. Here all ranks share one process, so that is a bug "
        "only if the connector keeps nothing of a rank in its module. Test the line with one rank, "
        "or use kv_transfer_config with `ranks` under [model] to have it judged"
    )


def probe(interpreter: Interpreter) -> Probed:
    if interpreter.subject.has_untried_ranks and (why := _why_ranks_cannot_be_judged(interpreter)):
        return Probed(interpreter.subject, out_of_reach=why)
    prober = _Prober(interpreter)
    outcome = prober.find_a_start()
    if not (outcome.refusal or outcome.inconclusive):
        prober.learn_whether_pages_may_change()
        prober.leave_out_what_is_refused()
        outcome = prober.find_the_span()
        has_missed = not (outcome.stats["loads"] or outcome.failed or outcome.inconclusive)
        if has_missed and interpreter.subject.load_worker:
            outcome = prober.try_as_a_pair() or outcome
        if "engines" in prober.capabilities and "engines" not in prober.space.left_out:
            prober.learn_whether_engines_may_share()
        prober.learn_whether_salts_may_repeat()
    probed = dataclasses.replace(
        prober.interpreter.subject, space=prober.space, capabilities=prober.capabilities
    )
    refusal = outcome.refusal and f"the subject did not start with any set-up: {outcome.refusal}"
    problem = outcome.inconclusive or refusal
    return Probed(
        probed,
        prober.notes,
        problem,
        outcome.logged_errors,
        prober.other_block_sizes,
        list(prober.refused.values()),
        list(prober.corrupting.values()),
        has_loaded=bool(outcome.stats["loads"]),
    )
