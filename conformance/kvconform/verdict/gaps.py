"""What a finished search left out, and whether that leaves it without a verdict."""

from collections.abc import Iterator, Mapping

from kvconform.cases.actions import SUITES
from kvconform.results.messages import BY_THE_ENGINE, SubjectInfo, Tally
from kvconform.results.report import Gap, left_out, unexcused, unseen
from kvconform.rules.ordering import LoadWhatWasGranted

_UNSEEN = (
    "races of the connector's {}, unless they gave wrong bytes, because the simulator saw none of "
    "those copies (native code must have made them)"
)
_UNTRACED = (
    "none of the connector's {} was traced on this device, so none could be held back to show a "
    "race. Only Tensor.copy_, swap_blocks_batch and cuMemcpyBatchAsync are traced"
)
_UNKNOWN_TIER = (
    "leaks in the connector's own tier were not checked, since its size is not known: declare it "
    "as host_tier under [capabilities]"
)


def _refusals(suite: str, tally: Tally) -> list[Gap]:
    examples, refused = tally.stats["examples"], tally.refusals.total()
    gap = unexcused if 2 * refused > examples else left_out
    reasons = (reason for reason, _ in tally.refusals.most_common(1))
    start = f"{suite}: the subject did not start in {refused} of {examples} set-ups"
    return gap(*(f"{start}: {reason}" for reason in reasons))


def _not_offered(subject: SubjectInfo) -> Iterator[str]:
    if "load-failure" not in subject.capabilities:
        yield "no load was made to fail: the subject declares no way to fail one (see `fault_hook`)"
    if subject.vllm_version and subject.detects_races and "ranks" not in subject.capabilities:
        yield "only one rank ran: `ranks` under [model] asks for more"


def _of_the_copies(total: Tally, subject: SubjectInfo) -> list[Gap]:
    seen = {"stores": total.stats["stores"], "loads": LoadWhatWasGranted.name in total.exercised}
    missed = [copies for copies, are_seen in seen.items() if total.stats["loads"] and not are_seen]
    if subject.detects_races:
        return unseen(*map(_UNSEEN.format, missed))
    return unexcused(*map(_UNTRACED.format, missed))


def gaps(tallies: Mapping[str, Tally], on_engines: Tally, subject: SubjectInfo) -> list[Gap]:
    """Lists a search's gaps. `tallies` are by suite, and `on_engines` includes the saved cases."""
    found = [gap for suite, tally in tallies.items() for gap in _refusals(suite, tally)]
    found += left_out(*_not_offered(subject)) if "lifecycle" in tallies else []
    engine = [tally for suite, tally in tallies.items() if SUITES[suite].drives == "engine"]
    if not engine:
        return found
    if {"host-tier", "prefill-decode"}.isdisjoint(subject.capabilities):
        found += left_out(_UNKNOWN_TIER)
    examples = sum(tally.stats["examples"] for tally in engine)
    # A connector that always misses breaks no rule, and has proved nothing.
    if examples and not any(tally.stats["loads"] for tally in engine):
        has_stepped = any(tally.stats["steps"] for tally in engine)
        what = "the connector never loaded anything" if has_stepped else "no engine step ran"
        found += unexcused(f"{what} in {examples} examples")
    if 2 * (cut_short := sum(tally.suppressed[BY_THE_ENGINE] for tally in engine)) > examples:
        found += unexcused(f"a bug of the engine ended {cut_short} of {examples} examples early")
    return found + _of_the_copies(on_engines, subject)
