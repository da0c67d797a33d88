"""The part of `architectures.py` that runs beside vLLM."""

import dataclasses
import json
import math
from pathlib import Path

from kvconform.config.model_shape import ModelShape
from kvconform.harness.probing import asked_twice
from kvconform_adapters.vllm import cache_specs, platform, served


def _write(folder):
    from transformers.models.auto import CONFIG_MAPPING, modeling_auto
    from vllm.model_executor.models import registry

    tables = (table for name, table in vars(modeling_auto).items() if name.endswith("_NAMES"))
    types = {
        name: model_type
        for table in tables
        for model_type, name in reversed(table.items())
        if isinstance(name, str) and model_type in CONFIG_MAPPING
    }
    paths = {}
    for name in sorted(types.keys() & registry.ModelRegistry.get_supported_archs()):
        try:
            config = json.loads(CONFIG_MAPPING[types[name]]().to_json_string(use_diff=False))
        except Exception:  # it has no defaults, such as for a model that is made of others
            continue
        paths[name] = str(Path(folder, f"{name}.json"))
        Path(paths[name]).write_text(json.dumps(config | {"architectures": [name]}))
    return paths


def write(interpreter, folder):
    return served.in_a_fork(_write, folder)


def _outline(groups):
    """Each kind of cache: how it is managed, its relative block size, and its bytes for a token."""
    unit = math.gcd(*map(cache_specs.block_size_of, groups))
    outline = set()
    for group in groups:
        kind = [*cache_specs.kind_of(group), "full"][0]
        for spec in cache_specs.specs_by_layer(group).values():
            size = 0 if kind == "state" else spec.real_page_size_bytes // spec.block_size
            heads = getattr(spec, "num_kv_heads", 0)
            outline.add((kind, spec.block_size // unit, heads, -(-size // 8) * 8))
    return sorted(outline)


def _read(path):
    from kvconform_adapters.vllm.served import layout

    read = layout._Reader.read

    def with_the_real_groups(reader, *arguments):
        return read(reader, *arguments), _outline(reader._caches.groups)

    layout._Reader.read = with_the_real_groups
    answer = layout.of_model(path, ranks=1, hybrid=True)
    return (str(answer), None) if isinstance(answer, str) else answer


def judge(interpreter, path):
    with platform.without_triton():
        from kvconform_adapters.vllm.served import engine_config, layout  # noqa: F401
    model, real = served.in_a_fork(_read, path)
    subject = dataclasses.replace(interpreter.subject, read_model=lambda *arguments: model)
    subject = ModelShape(config=Path(path)).applied_to(subject)
    if subject.unmodelled:
        return "refused", model if isinstance(model, str) else subject.unmodelled[0]
    ours = []

    def engine(setup, bench):
        made = interpreter.subject.engine(setup, bench)
        ours[:] = _outline(made._scheduler.kv_cache_config.kv_cache_groups)
        return made

    watched = dataclasses.replace(interpreter, subject=dataclasses.replace(subject, engine=engine))
    outcome = watched.run(asked_twice(subject))
    if (
        problem := outcome.refusal
        or outcome.inconclusive
        or (outcome.failed and outcome.violations)
    ):
        return "wrong", str(problem)[-300:].replace("\n", " ")
    if not outcome.stats["loads"] or ours != real:
        return "wrong", f"{outcome.stats['loads']} loads with {ours}, for {real}"
    return "modelled", ", ".join(sorted({kind for kind, *_ in real}))
