"""The reference with one part replaced by a faulty subclass. Every rule catches at least one."""

from typing import NamedTuple

from kvconform_reference.faulty import planners, queues, rings, schedulers, workers


class Variant(NamedTuple):
    part: type
    rule: str
    suite: str
    device: str = "sim"


VARIANTS = {
    # The five original bugs.
    "shared-event": Variant(queues.SharedEvent, "distinct-event-per-store", "queue"),
    "wrapping-ring": Variant(rings.WrappingRing, "slot-ownership", "ring"),
    "frontier-as-horizon": Variant(planners.FrontierAsHorizon, "stores-are-reachable", "stores"),
    "double-release": Variant(planners.DoubleRelease, "one-release-per-request", "lifecycle"),
    "save-without-block-table": Variant(
        planners.SaveWithoutBlockTable, "no-crash-on-legal-input", "lifecycle"
    ),
    # The other rules.
    "ring-without-wait": Variant(rings.RingWithoutWait, "slot-ownership", "ring"),
    "early-refill": Variant(rings.EarlyRefill, "slot-ownership", "ring"),
    "out-of-step-after-an-error": Variant(rings.OutOfStepAfterAnError, "slot-ownership", "ring"),
    "reloads-only-the-slot": Variant(rings.ReloadsOnlyTheSlot, "slot-ownership", "ring"),
    "replays-without-join": Variant(rings.ReplaysWithoutJoin, "slot-ownership", "ring"),
    "store-without-wait": Variant(queues.StoreWithoutWait, "store-after-write", "queue"),
    "blocking-submit": Variant(queues.BlockingSubmit, "no-over-synchronisation", "queue"),
    "pageable-tier": Variant(queues.PageableTier, "async-copies-are-pinned", "queue"),
    "shallow-flush": Variant(queues.ShallowFlush, "flush-drains-queue", "queue"),
    "dropping-shutdown": Variant(queues.DroppingShutdown, "drains-at-shutdown", "queue"),
    "silent-after-shutdown": Variant(
        queues.SilentAfterShutdown, "refuses-late-submissions", "queue"
    ),
    "load-done-when-launched": Variant(queues.LoadDoneWhenLaunched, "recv-after-data", "queue"),
    "early-free": Variant(queues.StoreDoneWhenLaunched, "source-kept-until-read", "queue"),
    "cuda-only": Variant(queues.CudaOnly, "device-portable", "queue", "sim-npu"),
    "tail-stored-twice": Variant(planners.TailStoredTwice, "tail-stored-once", "stores"),
    "tail-dropped": Variant(planners.TailDropped, "tail-stored-once", "stores"),
    "never-hits": Variant(planners.NeverHits, "stores-are-reusable", "stores"),
    "load-without-wait": Variant(queues.LoadWithoutWait, "load-after-prior-access", "lifecycle"),
    "swallowed-failure": Variant(queues.SwallowedFailure, "failure-in-time", "lifecycle"),
    "sync-load-without-wait": Variant(
        workers.SyncLoadWithoutWait, "sync-load-before-use", "lifecycle"
    ),
    "sends-unheld": Variant(workers.SendsUnheld, "send-only-if-held", "lifecycle"),
    "failed-load-never-received": Variant(
        workers.FailedLoadNeverReceived, "recv-exactly-once", "lifecycle"
    ),
    "fails-every-load": Variant(workers.FailsEveryLoad, "loads-succeed", "lifecycle"),
    "never-sends": Variant(workers.NeverSends, "eventually-completes", "lifecycle"),
    "slow-reports": Variant(workers.SlowReports, "prompt-release", "lifecycle"),
    "async-miss": Variant(planners.AsyncMiss, "lookup-shape", "lifecycle"),
    "pinning-lookup": Variant(planners.PinningLookup, "lookup-repeatable", "lifecycle"),
    "loads-one-too-many": Variant(planners.LoadsOneTooMany, "load-what-was-granted", "lifecycle"),
    "survives-reset": Variant(planners.SurvivesReset, "loaded-kv-correct", "lifecycle"),
    "stores-last-token": Variant(planners.StoresLastToken, "store-only-valid-kv", "lifecycle"),
    "no-flush": Variant(planners.NoFlush, "source-kept-until-read", "lifecycle"),
    "publishes-early": Variant(planners.PublishesEarly, "publish-after-store", "lifecycle"),
    "edits-sent-plan": Variant(planners.EditsSentPlan, "roles-share-nothing", "lifecycle"),
    "shared-across-tenants": Variant(
        planners.SharedAcrossTenants, "keys-isolate-tenants", "lifecycle"
    ),
    "ignores-opt-out": Variant(planners.IgnoresOptOut, "honours-cache-opt-out", "lifecycle"),
    "skips-split-blocks": Variant(planners.SkipsSplitBlocks, "computed-is-stored", "lifecycle"),
    "stores-all-or-nothing": Variant(
        planners.StoresAllOrNothing, "computed-is-stored", "lifecycle"
    ),
    "evicts-head-first": Variant(planners.EvictsHeadFirst, "evicts-least-recent", "lifecycle"),
    "ignores-local-hits": Variant(planners.IgnoresLocalHits, "evicts-least-recent", "lifecycle"),
    "stores-only-last-window": Variant(
        planners.StoresOnlyLastWindow, "matches-local-hits", "stores"
    ),
    "keeps-failed-entries": Variant(
        planners.KeepsFailedEntries, "failed-entry-is-dropped", "lifecycle"
    ),
    "raises-after-a-failed-store": Variant(
        queues.RaisesAfterAFailedStore, "survives-io-errors", "lifecycle"
    ),
    "remembers-aborted-requests": Variant(
        planners.RemembersAbortedRequests, "state-is-bounded", "lifecycle"
    ),
    "sleeps-in-lookup": Variant(planners.SleepsInLookup, "scheduler-never-blocks", "lifecycle"),
    "never-sleeps": Variant(planners.NeverSleeps, "keeps-engine-awake", "lifecycle"),
    "leaks-aborted-load": Variant(schedulers.LeaksAbortedLoad, "no-leak-at-rest", "lifecycle"),
}
