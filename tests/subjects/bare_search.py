"""Questions that are answered beside the subject, in the child."""

from kvconform.cases.signature import injected_faults
from kvconform.search.machine import Machine


def machine_reaches(interpreter, goal):
    """Whether it fails in this place within 400 examples, whatever else it meets on the way."""
    (place, needs), reached = goal, []

    def take(outcome):
        is_there = tuple(place) in [violation.place for violation in outcome.violations]
        reached.append(is_there and set(needs) <= injected_faults(outcome.case))
        return not reached[-1] and len(reached) < 400

    Machine(interpreter, "lifecycle", 0).run(take)
    return reached[-1]
