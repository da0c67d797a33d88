"""Makes vLLM's own parser and config classes turn the words of a line into a `VllmConfig`."""

import argparse
import contextlib
import io
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvconform.core.errors import UsageError, describe
from kvconform.core.losses import one_line
from kvconform.core.validation import read_text
from kvconform_adapters.vllm import compat, platform, seams
from kvconform_adapters.vllm.served import other_layers


class NotModelled(Exception):
    """Says why kvconform cannot test this model."""


class _CannotImport(BaseException):
    """Passes by the handlers in vLLM's registry."""


class Parsed(NamedTuple):
    arguments: argparse.Namespace
    given: dict[str, str]
    """For each argument that is not at its default, the title of its group in `--help`."""


def parse(words: list[str]) -> Parsed:
    """Takes the words that follow `vllm serve`."""
    from vllm.entrypoints.common.cli_args import make_arg_parser

    other_layers.stand_in_for_packages()
    parser = FlexibleArgumentParser(prog="vllm")
    serve = make_arg_parser(parser.add_subparsers().add_parser("serve"))
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        try:
            arguments = parser.parse_args(["serve", *words])
        except (SystemExit, OSError, ValueError) as error:
            cause = said.getvalue().partition("error: ")[2].strip() or one_line(error)
            raise UsageError(f"vLLM does not take this line: {cause}") from None
    arguments.model = arguments.model_tag or arguments.model
    defaults = serve.parse_args([])
    given = {
        action.dest: str(group.title)
        for group in serve._action_groups
        for action in group._group_actions
        if getattr(arguments, action.dest, None) != getattr(defaults, action.dest, None)
    }
    return Parsed(arguments, given)


def _config_file(model: str) -> Path:
    """From the Hugging Face Hub, unless the model is a file or a folder."""
    from transformers.utils import cached_file

    try:
        return Path(model if Path(model).is_file() else cached_file(model, "config.json") or "")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot get the config of the model {model}: {describe(error).splitlines()[0]}\n"
            "Check the name. A gated model needs HF_TOKEN, and with HF_HUB_OFFLINE or no network "
            "the config must be cached. You can also name a folder that holds its config.json."
        ) from None


def _as_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None


def _as_vllm_wants_it(model: str, text_only: bool) -> str:
    """A local config becomes a folder whose config.json is UTF-8 and names an architecture."""
    from transformers.models.auto import modeling_auto as auto

    if not (text_only or Path(model).is_file() or Path(model, "config.json").is_file()):
        return model
    path = _config_file(model)
    config, folder = _as_json(path), Path(tempfile.mkdtemp())
    names = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if text_only:
        inherited = {
            k: v for k, v in config.items() if k.endswith(("dtype", "quantization_config"))
        }
        config = inherited | {k: v for k, v in config["text_config"].items() if v is not None}
        config.pop("architectures", None)
    if isinstance(config, dict) and config.get("model_type") in names:
        config["architectures"] = config.get("architectures") or [names[config["model_type"]]]
    if text_only and not {*config.get("architectures", ())} & {*registry.ModelRegistry.models}:
        raise ValueError("vLLM has no class for its language model alone")
    for other in path.parent.glob("*.json") if path.name == "config.json" else ():
        if other != path:  # such as the quantisation's config
            (folder / other.name).symlink_to(other.resolve())
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    return str(folder)


def create(arguments: argparse.Namespace, text_only: bool = False) -> Any:
    """With `text_only`, the model is only the language model within a multimodal one."""
    name, changed = arguments.model, argparse.Namespace(**vars(arguments))
    if "://" in name or name.endswith(".gguf"):
        raise UsageError(
            f"vLLM would fetch or open the weights at {name}. In its place, name a folder that "
            "holds the model's config.json"
        )
    changed.model, changed.tokenizer = _as_vllm_wants_it(name, text_only), None
    changed.trust_remote_code, changed.skip_tokenizer_init = False, True
    changed.load_format, changed.model_loader_extra_config = "dummy", {}
    changed.distributed_executor_backend, changed.data_parallel_backend = "mp", "mp"
    changed.language_model_only = True  # an encoder has no KV cache, and may need more files
    changed.reasoning_parser, changed.otlp_traces_endpoint = "", None
    os.environ["VLLM_USE_MODELSCOPE"] = "0"
    # The other process would have neither the simulated device nor the missing packages.
    seams.patch(registry, _run_in_subprocess=_inspect_here)
    compat.let_vllm_choose_the_runner()
    platform.claim_gpus_and_triton()
    try:
        engine_arguments = AsyncEngineArgs.from_cli_args(changed)
        return engine_arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except _CannotImport as error:
        raise ImportError(error) from None
    except Exception as error:
        _config_file(name)
        if "trust_remote_code" in str(error):
            raise NotModelled("its config needs remote code, which kvconform never runs") from None
        raise


def has_a_language_model_within(model: str) -> bool:
    config = _as_json(_config_file(model))
    return isinstance(config, dict) and bool(config.get("text_config"))


def takes_images(config: Any, arguments: argparse.Namespace) -> bool:
    is_multimodal = config.model_config.multimodal_config or has_a_language_model_within(
        arguments.model
    )
    return bool(is_multimodal) and not getattr(arguments, "language_model_only", False)


def _inspect_here(inspect: Callable[[], Any]) -> Any:
    with platform.without_triton():
        try:
            return inspect()
        except Exception as error:  # vLLM would only log it
            raise _CannotImport(f"its module cannot be imported: {one_line(error)}") from None


def why(error: BaseException) -> str:
    """Without what pydantic wraps around the message of one of vLLM's checks."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    return str(error) if isinstance(error, NotModelled | ImportError) else one_line(error)
