"""Joins the lines of a prefill engine and a decode engine into one deployment."""

from collections.abc import Sequence

from kvconform.config.deployment import Deployment
from kvconform.config.serve_lines import ServeLine
from kvconform.core.errors import UsageError
from kvconform.core.setups import PrefillEngine
from kvconform_adapters.vllm.served import deployment
from kvconform_adapters.vllm.transfer_config import DECODE_ENGINE, EXTRA

_FOLLOW_THE_RANKS = ("ranks", "kv_heads", "head_replicas")


def _role_of(engine: Deployment) -> str:
    config = engine.kv_transfer_config or {}
    children = config.get(EXTRA, {}).get("connectors", [])
    roles = (each.get("kv_role") for each in (config, *children))
    return next((role for role in roles if role in ("kv_producer", "kv_consumer")), "")


def _cache_of(engine: Deployment) -> object:
    """Without what follows from its tensor parallelism."""
    if not (model := engine.model):
        return None
    shape = {key: value for key, value in model.shape.items() if key not in _FOLLOW_THE_RANKS}
    return shape, {(group.kind, group.window) for group in model.groups}, model.groups[0].block_size


def _take_the_prefill_engines_keys(pair: Deployment, prefill: Deployment) -> None:
    """A prefill engine loads nothing from its peer, and a decode engine computes no prompt."""
    theirs, ours = prefill.keys, pair.keys
    differing = {key for key in {*theirs, *ours} if theirs.get(key) != ours.get(key)}
    if own := sorted(differing.intersection(PrefillEngine.model_fields)):
        ours["prefill_engine"] = {key: key in theirs for key in own}
    if "no_chunked_prefill" in theirs:
        ours["no_chunked_prefill"] = True
    for key in sorted(differing - {*own, "on_load_failure", "no_chunked_prefill"}):
        pair.unmodelled.append(f"the lines differ in {key}, and both run as the decode engine's")


def read(lines: Sequence[ServeLine]) -> Deployment:
    """The first line is the prefill engine, unless the roles say otherwise."""
    engines = [deployment.read(line) for line in lines]
    is_reversed = _role_of(engines[0]) == "kv_consumer" or _role_of(engines[1]) == "kv_producer"
    prefill, decode = reversed(engines) if is_reversed else engines
    if not (prefill.kv_transfer_config and decode.kv_transfer_config):
        raise UsageError("two lines are a prefill and a decode engine, and each needs a connector")
    pair = decode.model_copy(deep=True)
    pair.subject, pair.env = prefill.subject, decode.env | prefill.env
    pair.kv_transfer_config = prefill.kv_transfer_config | {DECODE_ENGINE: pair.kv_transfer_config}
    pair.kept = [f"tensor parallelism of {prefill.ranks} for prefill and {decode.ranks} for decode"]
    _take_the_prefill_engines_keys(pair, prefill)
    if _cache_of(prefill) != _cache_of(decode):
        pair.unmodelled.append("the engines' caches differ, and both run with the same one")
    fewer, more = sorted(engine.ranks for engine in engines)
    if fewer < more:  # the engine with fewer ranks gets one, and the other keeps the ratio
        wider = deployment.read(lines[engines[1].ranks == more], more // fewer)
        pair.model, pair.shrunk = wider.model, wider.shrunk
        pair.keys["single_decoder" if decode.ranks == fewer else "single_prefiller"] = True
    for name in ("always", "left_out", "unmodelled"):
        setattr(pair, name, list(dict.fromkeys(getattr(prefill, name) + getattr(pair, name))))
    return pair
