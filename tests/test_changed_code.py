"""With a base, the search favours what has changed, and the report says what of it never ran."""

import pytest

from kvconform.coverage import changed_lines

CODE = """\
def lookup(request):
    '''Counts tokens.'''
    hit = find(request)
    pin(hit)
    if hit:
        return len(hit)
    return 0
"""


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("find(request)", "find(\n        request,  # all of it\n    )", set()),
        ("Counts tokens.", "Counts\n    blocks.", set()),
        ("\n", "\r\n", set()),
        ("def lookup", "\ufeff\n\ndef lookup", set()),
        ("if hit:", "if not hit:", {5}),
        ("len(hit)", "len(\n            hit\n        ) - 1", {6}),
        ("    pin(hit)\n", "", {3, 4}),
        ("    return 0", "    unpin(hit)\n    return 0", {7}),
        ("    pin(hit)\n    if hit:\n", "    if hit:\n        pin(hit)\n", {3, 4, 5}),
        ("    return 0", "        return 0", {7}),
    ],
)
def test_only_a_change_to_the_code_counts(old, new, lines):
    assert changed_lines.between(CODE.encode(), CODE.replace(old, new).encode()) == lines


SUBJECT = """\
import planted
from kvconform.coverage import probes
probes.measure("policy".__eq__)
import policy
def subject(): return planted._at_start(policy.start)
"""
POLICY = """\
def start(setup):
    if setup.priority and setup.max_model_len == 32 and setup.spare_blocks == 0:
        open("starts", "a").write({rare})
    if setup.layers == 31:
        return {never}
"""


@pytest.mark.slow
def test_a_rare_changed_line_runs_far_more_often_and_one_that_never_runs_is_named(
    kvconform, user_folder
):
    def run(**in_the_base):
        for folder, changes in ((user_folder, {}), (user_folder / "base", in_the_base)):
            folder.mkdir(exist_ok=True)
            (folder / "mine.py").write_text(SUBJECT)
            (folder / "policy.py").write_text(
                POLICY.format(**{"rare": "'x'", "never": 1} | changes)
            )
        (user_folder / "starts").write_text("")
        search = "--suite=lifecycle", "--no-cases", "--search=walker", "--examples=80"
        result = kvconform("run", "mine:subject", "--against=base", *search)
        assert result.status == 0
        return result, len((user_folder / "starts").read_text())

    same, by_chance = run()
    changed, steered = run(rare="''", never=2)
    assert steered > 3 * by_chance > 0
    assert "changed lines" not in same.stdout
    assert changed.report["coverage"]["policy.py"]["changed_lines"] == [3, 5]
    words = " ".join(changed.stdout.split())
    assert "with 1 of the 2 changed lines" in words
    assert "changed lines that never ran: policy.py:5" in words
