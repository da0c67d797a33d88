"""What a finished search left out, and whether that leaves it without a verdict."""

from collections import Counter
from collections.abc import Mapping

from kvconform.cases.actions import SUITES
from kvconform.results.messages import SubjectInfo, Tally
from kvconform.results.report import Report
from kvconform.rules.ordering import LoadWhatWasGranted

_ON_LOADS = LoadWhatWasGranted.name
_UNSEEN = (
    "races of the connector's {}, unless they gave wrong bytes: the simulator saw none of those "
    "copies, which native code must have made"
)


def gaps(tallies: Mapping[str, Tally], subject: SubjectInfo) -> Report:
    report, engine = Report(), Counter[str]()
    for suite, tally in tallies.items():
        examples, refused = tally.stats["examples"], tally.refusals.total()
        if refused:
            [(reason, _)] = tally.refusals.most_common(1)
            (report.inconclusive if 2 * refused > examples else report.notes).append(
                f"{suite}: the subject did not start in {refused} of {examples} set-ups: {reason}"
            )
        if SUITES[suite].drives == "engine":
            engine += tally.stats
    if "lifecycle" in tallies:
        if "load-failure" not in subject.capabilities:
            report.notes.append("no load was made to fail: the subject declares no way to")
        if subject.vllm_version and subject.detects_races and "ranks" not in subject.capabilities:
            report.notes.append("only one rank ran: `ranks` under [model] asks for more")
    # A connector that always misses breaks no rule, and has proved nothing.
    if engine["examples"] and not engine["loads"]:
        examples = engine["examples"]
        report.inconclusive.append(f"the connector never loaded anything in {examples} examples")
    if engine["loads"] and subject.detects_races:
        checked = {rule for tally in tallies.values() for rule in tally.exercised}
        for copies, are_seen in (("stores", engine["stores"]), ("loads", _ON_LOADS in checked)):
            report.unseen += [] if are_seen else [_UNSEEN.format(copies)]
    return report
