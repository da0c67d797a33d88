"""Rewrites the table in subjects.md: a short search on each connector in vLLM's factory.

    unshare --map-root-user --net sh -c 'ip link set lo up && python docs/make_connector_table.py'

Fetch first what it needs, with `kvconform fetch vllm:LMCacheConnectorV1 --vllm 0.36.0` and the
same for `vllm:LMCacheMPConnector`.
"""

import contextlib
import re
import tempfile
from pathlib import Path

from kvconform.config.settings import Settings
from kvconform.core.errors import UsageError
from kvconform.process.supervisor import Supervisor
from kvconform.runner.session import Session
from kvconform_adapters.vllm.releases import NEWEST_TESTED, import_paths

PAGE = Path(__file__).with_name("subjects.md")
HEADING = "| Connector | Verdict | Rules broken, or what stops it |\n|---|---|---|\n"
SECONDS = 10


def registered() -> list[str]:
    factory = (
        import_paths(NEWEST_TESTED)[0] / "vllm/distributed/kv_transfer/kv_connector/factory.py"
    )
    return sorted(re.findall(r'\.register_connector\(\s*"(\w+)"', factory.read_text()))


def in_brief(problem: str) -> str:
    cause = re.split(r"(?:Error:|Value error,) ", problem)[-1]
    return re.split(r"\. |\n| \(at | \[| \(/", cause)[0].replace("|", "/")


def row(name: str, supervisor: Supervisor, out: Path) -> str:
    settings = Settings(subject=f"vllm:{name}", vllm=NEWEST_TESTED, seconds=SECONDS, out=out)
    session = Session(settings, supervisor)
    try:
        session.run_all({})
    except UsageError as error:
        return f"| {name} | cannot be loaded | {in_brief(str(error))} |\n"
    report = session.report
    if report.verdict == "inconclusive":
        return f"| {name} | inconclusive | {in_brief(report.inconclusive[0])} |\n"
    rules = ", ".join(sorted({f"`{finding.rule}`" for finding in report.findings if finding.fails}))
    return f"| {name} | {report.verdict}, with {report.stats.loads} loads | {rules} |\n"


if __name__ == "__main__":
    with contextlib.closing(Supervisor()) as supervisor, tempfile.TemporaryDirectory() as out:
        rows = "".join(row(name, supervisor, Path(out)) for name in registered())
    before, _, after = PAGE.read_text().partition(HEADING)
    PAGE.write_text(before + HEADING + rows + re.sub(r"\A(\|.*\n)*", "", after))
