"""Writes docs/findings.md from the known causes: `python docs/make_findings.py`."""

import json
from pathlib import Path

from jinja2 import Template

from kvconform.cases.known_causes import KnownCause, known_causes

DOCS = Path(__file__).parent
EVIDENCE = [json.loads(p.read_bytes()) for p in sorted(DOCS.glob("hardware-evidence/*.json"))]


def _condition(text: str) -> str:
    if text.startswith("!"):
        return f"`{text[1:]}` at its default"
    return " or ".join(f"`{name}`" for name in text.split("|"))


def _case(name: str, cause: KnownCause) -> str:
    is_a_file = (DOCS / "findings" / f"{name}.yaml").exists()
    text = f"[`{name}`](findings/{name}.yaml)" if is_a_file else f"`{name}`"
    change = cause.passes_with.get(name)
    return f"{text} (passes with `{change}`)" if change else text


def _confirmations(cause: KnownCause) -> str:
    """The devices and releases on which one of its cases failed as listed."""
    seen = {
        f"{evidence['device']['name']} with {result['vllm']}"
        for evidence in EVIDENCE
        for result in evidence["results"]
        if result["outcome"] == "known failure" and cause.is_in(result["subject"], result["vllm"])
        if any(result["test"].endswith(f"-{name}.yaml]") for name in cause.cases)
    }
    return ", ".join(sorted(seen))


def _facts(cause: KnownCause) -> dict[str, str]:
    connectors = (subject.removeprefix("vllm:") for subject in cause.subjects)
    workaround = (
        cause.workaround
        and f"`{cause.workaround}`."
        + f" Cost: {cause.workaround_cost}" * bool(cause.workaround_cost)
    )
    facts = {
        "Connectors": ", ".join(connectors) or "any",
        "Releases": f"`{cause.releases}`",
        "Needs": ", ".join(map(_condition, cause.conditions)),
        "Workaround": workaround,
        "Fix": cause.fix,
        "Cases": ", ".join(_case(name, cause) for name in cause.cases),
        "Confirmed on": _confirmations(cause),
        "Upstream": cause.upstream and f"[vllm#{Path(cause.upstream).name}]({cause.upstream})",
    }
    return {heading: text.strip() for heading, text in facts.items() if text}


def render() -> str:
    def section(name: str) -> list[KnownCause]:
        return [cause for cause in known_causes() if cause.section == name]

    text = (DOCS / "findings.md.j2").read_text("utf-8")
    template = Template(text, trim_blocks=True, keep_trailing_newline=True)
    return template.render(section=section, facts=_facts)


if __name__ == "__main__":
    (DOCS / "findings.md").write_text(render(), "utf-8")
