"""The rules, most specific first. When one fault breaks several, the first one names it."""

from kvconform.rules import (
    comparison,
    contents,
    copy_queue,
    engine_health,
    footprint,
    ordering,
    progress,
    recovery,
    reports,
    tenants,
)
from kvconform.rules.checker import Checker
from kvconform.rules.tier import completeness, hits, store_set

_CHECKERS: tuple[type[Checker], ...] = (
    engine_health.DevicePortable,
    reports.LookupShape,
    engine_health.RolesShareNothing,
    reports.OneReleasePerRequest,
    reports.SendOnlyIfHeld,
    reports.RecvExactlyOnce,
    reports.FailureInTime,
    copy_queue.RefusesLateSubmissions,
    ordering.LoadWhatWasGranted,
    ordering.SyncLoadBeforeUse,
    ordering.RecvAfterData,
    ordering.LoadAfterPriorAccess,
    ordering.StoreAfterWrite,
    ordering.SourceKeptUntilRead,
    ordering.PublishAfterStore,
    ordering.SlotOwnership,
    tenants.HonoursCacheOptOut,
    tenants.KeysIsolateTenants,
    tenants.KeysIsolateModels,
    contents.StoreOnlyValidKV,
    contents.LoadedKVCorrect,
    # A dead copy thread looks like a stall, so a crash outranks the rules on progress.
    engine_health.NoCrashOnLegalInput,
    recovery.SurvivesIoErrors,
    reports.LoadsSucceed,
    progress.EventuallyCompletes,
    engine_health.KeepsEngineAwake,
    engine_health.LookupRepeatable,
    engine_health.NoLeakAtRest,
    footprint.StateIsBounded,
    copy_queue.DistinctEventPerStore,
    copy_queue.NoOverSynchronisation,
    copy_queue.AsyncCopiesArePinned,
    copy_queue.FlushDrainsQueue,
    copy_queue.DrainsAtShutdown,
    store_set.StoresAreReachable,
    store_set.TailStoredOnce,
    hits.StoresAreReusable,
    completeness.ComputedIsStored,
    hits.MatchesLocalHits,
    hits.EvictsLeastRecent,
    reports.PromptRelease,
    recovery.FailedEntryIsDropped,
    footprint.SchedulerNeverBlocks,
    comparison.NoWorseThanTheBase,
)
RULES = {checker.name: checker for checker in _CHECKERS}

__all__ = ["RULES", "Checker"]
