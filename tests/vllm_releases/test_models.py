"""A model's config gives the cache groups that vLLM gives, and the search stays within them."""

import json

import pytest

from kvconform.cases import files
from kvconform.core.errors import UsageError
from kvconform.runner.corpus_file import CorpusFile
from kvconform.runner.doctor import examine

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("0.36.0")]

GEMMA = {"num_attention_heads": 16, "num_key_value_heads": 8, "num_hidden_layers": 12}
MODELS = {
    "llama": ({"num_key_value_heads": 8}, ["full"], (8, 128)),
    "gemma3": (
        {"text_config": {**GEMMA, "hidden_size": 3840, "sliding_window": 1024}},
        ["window"] * 5 + ["full"],
        (8, 256),
    ),
    "llama4": ({}, ["attention_chunk"] * 3 + ["full"], (8, 128)),
    "qwen3_next": ({}, ["state"] * 3 + ["full"], (2, 256)),
    "deepseek_v32": ({"index_topk": 2048}, ["full"], (1, 576)),
}


@pytest.fixture
def serving(session, tmp_path):
    def with_config(text, subject="vllm:OffloadingConnector", **settings):
        (path := tmp_path / "my model.json").write_text(text, "utf-8-sig")
        return session(subject=subject, vllm="0.36.0", model={"config": path}, **settings)

    return with_config


def config_of(model_type):
    keys = MODELS[model_type][0] if model_type in MODELS else {}
    return json.dumps({"model_type": model_type, "torch_dtype": "bfloat16", **keys})


@pytest.mark.parametrize("model_type", MODELS)
def test_the_groups_are_vllms(serving, model_type):
    _, kinds, heads = MODELS[model_type]
    model = serving(config_of(model_type)).subject.space.model
    assert [group.kind for group in model.groups] == kinds
    assert (model.shape["kv_heads"], model.shape["head_size"]) == heads
    assert ("indexer_bytes" in model.shape) == model.shape["mla"] == (model_type == "deepseek_v32")


def test_a_model_is_read_after_a_weight_offloader_has_run(serving, session, tmp_path):
    session(subject="vllm:prefetch", vllm="0.36.0", examples=1).search("ring")
    assert serving(config_of("llama"), "vllm:reference").subject.space.model


def test_the_doctor_describes_each_group(serving):
    said = []
    assert examine(serving(config_of("gemma3")), said.append) == 0
    windows = [line for line in said if "window of 1024 tokens, 8 KV heads of size 256" in line]
    assert len(windows) == 5


def test_a_connector_for_one_group_gets_full_attention_as_in_vllm(serving):
    model = serving(config_of("gemma3"), "vllm:ExampleConnector").subject.space.model
    assert [group.kind for group in model.groups] == ["full"]


def test_neither_the_search_nor_a_bundled_case_leaves_the_model(serving, tmp_path):
    run = serving(
        config_of("qwen3_next"),
        "vllm:reference",
        examples=3,
        corpus=tmp_path,
        search="walker",
        suite="stores",
    )
    run.search("stores")
    path = files.BUNDLED / "found_in_vllm" / "shared-window-block.yaml"
    assert run.run_case(path, files.load(path), optional=True).verdict == "skipped"
    kept = CorpusFile(run.settings).read("stores")
    assert {sum("state" in g for g in entry.case["setup"]["groups"]) for entry in kept} == {3}


@pytest.mark.parametrize("model_type", ["deepseek_v4", "unheard_of"])
def test_a_model_that_is_not_modelled_is_inconclusive(serving, model_type):
    run = serving(config_of(model_type), seconds=0)
    run.search("stores")
    assert (run.subject.space.model, run.report.verdict) == (None, "inconclusive")
    assert "not of the model in my model.json" in run.report.inconclusive[0]


def test_a_config_that_is_no_json_is_wrong_usage(serving):
    with pytest.raises(UsageError, match="not valid JSON"):
        examine(serving('{"model_type": "llama",}'), print)
