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
    ("given", "is_a_file"),
    [("config.json", True), ("gone/config.json", True), ("org/Model-3.1", False)],
)
def test_a_models_config_is_a_file_beside_the_settings_or_a_name(tmp_path, given, is_a_file):
    (tmp_path / "kvconform.toml").write_text(f'[model]\nconfig = "{given}"\n')
    assert str(settings.from_file(tmp_path).model.config) == str(
        tmp_path / given if is_a_file else given
    )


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
