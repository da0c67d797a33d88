"""`issues/NAME.md`: one finding as a bug report that can be pasted upstream."""

import shlex
from importlib.metadata import version
from pathlib import Path

from kvconform.cases import files
from kvconform.cases.actions import SUITES, Action
from kvconform.cases.format import Case
from kvconform.report.facts import about_the_code
from kvconform.report.findings import replay_options
from kvconform.report.markdown import code, fenced
from kvconform.results.report import Finding
from kvconform.rules import RULES

_ACTIONS = {
    "submit": "Submit request {request} with a {tokens}-token prompt, max_tokens={max_tokens}",
    "append": "Append {tokens} tokens to the streaming session {request}",
    "step": "Run {times} engine step(s)",
    "wait": "Let {seconds} s pass while the engine steps",
    "abort": "Abort request {request}",
    "reset": "Call `reset_prefix_cache`",
    "fail_load": "Make the next KV load fail",
    "fail_store": "Make the next write to the remote store fail",
    "evict": "Delete one in every {every} objects from the external store",
    "damage": "Make one in every {every} objects of the external store unreadable",
    "io_error": "Make an upcoming I/O call of the kind {of} fail",
    "outage": "Make every I/O call of the kind {of} fail for {seconds} s",
    "soak": "Send one prompt many times, first to its end and then with an abort after each step",
    "restart": "Drain the engine, shut it down and start another",
    "kill": "Kill the engine and start another",
    "pause": "Pause the scheduler",
    "sleep": "Put the engine to sleep",
    "resume": "Resume the engine",
    "stall": "Stop the {side} engine of the P/D pair for {seconds} s",
    "retry": "Have the proxy send request {request} again, under the same external id",
    "disconnect": "Cut the network between the engines, and to a remote store, for {seconds} s",
    "fail_message": "Have an upcoming exchange on the network be {how}",
    "corrupt_transfer": "Flip one bit of the next KV transfer, which still reports success",
    "hold": "Delay {role}",
    "release": "Stop delaying {role}",
    "release_one": "Let one transfer complete, and go on delaying {role}",
    "store": "Compute {blocks} block(s), and submit their store as job {job}",
    "load": "Submit job {job}, which loads what job {source} stored",
    "poll": "Poll the copy queue for completed jobs",
    "flush": "Flush the copy queue",
    "shutdown": "Shut the copy queue down",
    "forward": "Run {times} forward pass(es) over the offloaded modules",
    "fail_forward": "Run a forward pass in which a module raises, and catch the exception",
    "reload": "Load new weights into every module",
}
_ARGUMENTS = {
    "prefix": "sharing its prefix with request {}",
    "shared": "for the first {} tokens",
    "salt": "with the cache salt {}",
    "adapter": "with the LoRA adapter {}",
    "priority": "with priority {}",
    "skips_cache": "with `skip_reading_prefix_cache`",
    "stops": "ending at a stop token",
    "streams": "as a streaming session",
    "mid_step": "during a forward pass",
    "external": "and reset the connector's cache too",
    "running": "preempting the running requests first",
    "nth": "counting to number {} from now",
    "lasts": "and every later read of the same CPU block",
    "keeps_first": "without aborting the first attempt",
    "graph": "by replaying a CUDA graph",
}
_ROLES = {
    "compute": "the compute stream",
    "store": "the copies from the GPU to the host",
    "load": "the copies from the host to the GPU",
    "thread": "the connector's background threads",
    "file": "the threads that write files",
    "rank": "the copies of every rank but the first",
}


def _in_words(action: Action) -> str:
    if not (sentence := _ACTIONS.get(action.name)):
        return code(str(action))
    values = {key: code(value) if isinstance(value, str) else value for key, value in action}
    if role := _ROLES.get(getattr(action, "role", "")):
        values["role"] = role
    others = (key for key in action.arguments() if f"{{{key}}}" not in sentence)
    clauses = (_ARGUMENTS.get(key, f"with `{key}` {{}}").format(values[key]) for key in others)
    return ", ".join([sentence.format(**values), *clauses])


def _steps(case: Case) -> str:
    steps = [_in_words(action) for action in case.actions]
    if SUITES[case.suite].drives == "engine":
        steps.append("Run until the engine is idle, then request each prompt again")
    return "\n".join(f"{number}. {step}." for number, step in enumerate(steps, 1))


def render(finding: Finding, case: Case, device: str) -> str:
    name, rule = Path(finding.case).name, RULES.get(finding.rule)
    seen = f"on the device {code(device)}, with a small test model in place of a real one."
    if device.startswith("sim"):
        seen = "on a simulator of the accelerator, with a small test model. This run used no GPU."
    parts = [
        f"# KV offloading or transfer: {finding.consequence} in {code(finding.subject)}",
        f"kvconform {version('kvconform')} found this {seen}",
    ]
    if cause := finding.cause:
        upstream = f" It is reported at {code(cause.upstream)}." if cause.upstream else ""
        parts.append(f"It looks like the known bug {code(cause.title)}.{upstream}")
    if finding.serve_line:
        parts += [
            "## Server flags",
            "These flags turn on the same features. The case below has the exact sizes.",
            fenced(finding.serve_line, "sh"),
        ]
    parts += ["## Steps", _steps(case), "## Expected"]
    parts.append(rule.statement() if rule else f"The check {code(finding.rule)} holds.")
    parts += ["## Got", fenced(f"{finding.message}\n{finding.evidence}")]
    if facts := about_the_code(finding):
        parts += ["## Code", fenced("\n".join(f"{fact.label}: {fact.text}" for fact in facts))]
    command = shlex.join(["kvconform", "replay", name, *replay_options(finding)])
    parts += ["## Replay", f"Save this case as {code(name)}:", fenced(files.dumps(case), "yaml")]
    return "\n\n".join([*parts, fenced(command, "sh")]) + "\n"
