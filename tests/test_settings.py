import json

import pytest

from kvconform.cli.init import write_settings
from kvconform.config import settings
from kvconform.core.errors import UsageError
from kvconform.runner.matrix import Row, parse_releases


def test_init_finds_the_connector_and_writes_what_reads_back(tmp_path):
    (tmp_path / "src" / "mine").mkdir(parents=True)
    (tmp_path / "src" / "mine" / "kv.py").write_text("class Mine(base.KVConnectorBase_V1): ...")
    write_settings(tmp_path, settings.Settings(vllm="0.30"), force=False)
    read = settings.from_file(tmp_path)
    assert (read.subject_name, read.vllm) == ("vllm:Mine", "0.30")
    assert read.kv_transfer_config["kv_connector_module_path"] == "mine.kv"
    with pytest.raises(UsageError, match="give --force"):
        write_settings(tmp_path, settings.Settings(), force=False)


@pytest.mark.parametrize("text", ["plain", "it's '''quoted'''", 'é \\ " \n'])
def test_init_keeps_a_config_as_it_was_given(tmp_path, text):
    config = {"kv_connector": "Mine", "kv_connector_extra_config": {"a.b": text, "none": None}}
    write_settings(tmp_path, settings.Settings(kv_transfer_config=config), force=False)
    assert settings.from_file(tmp_path).kv_transfer_config == config


def test_init_writes_the_server_of_a_bundled_connector(tmp_path):
    write_settings(tmp_path, settings.Settings(subject="vllm:LMCacheMPConnector"), force=False)
    read = settings.from_file(tmp_path)
    assert (read.subject_name, read.service[0].label) == ("vllm:LMCacheMPConnector", "lmcache")
    assert not read.overridden_by(settings.Settings(subject="reference")).service


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (
            {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096},
            {"kv_heads": 8, "head_size": 128, "dtype": "float16"},
        ),
        (
            {"text_config": {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, "dtype": "bfloat16"},
            {"mla": True, "head_size": 576, "dtype": "bfloat16"},
        ),
    ],
)
def test_the_shape_comes_from_a_models_own_config(tmp_path, config, keys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "kvconform.toml").write_text('[model]\nconfig = "config.json"\nlayers = 3\n')
    assert settings.from_file(tmp_path).model.setup_keys() == keys | {"layers": 3}


def test_a_range_of_releases():
    assert parse_releases("0.28..0.30,0.35.0") == ["0.28", "0.29", "0.30", "0.35.0"]
    assert parse_releases("0.26.0..0.27.1") == ["0.26.0", "0.27.1"]
    for text in (None, "0.35..0.28", "0.1..0.999999999", "newest"):
        with pytest.raises(UsageError, match="--vllm"):
            parse_releases(text)


def test_the_first_good_release_follows_the_last_bad_one():
    results = dict(zip("abcdef", ["pass", "fail", "pass", "fail", "skipped", "pass"], strict=True))
    row = Row(case="x", results=results)
    assert (row.first_bad, row.first_good) == ("b", "f")


def test_a_twin_is_the_same_with_and_without_quotes(tmp_path):
    for key in ('"torch.ops.own.copy"', "torch.ops.own.copy"):
        (tmp_path / "kvconform.toml").write_text(f'[twins]\n{key} = "own:copy"')
        assert settings.from_file(tmp_path).twins == {"torch.ops.own.copy": "own:copy"}
