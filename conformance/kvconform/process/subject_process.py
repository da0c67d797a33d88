"""One subject in its child process, as the settings describe it."""

import dataclasses
import os
import secrets
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from kvconform.config import plugins
from kvconform.config.deployment import Deployment
from kvconform.config.environment import Environment
from kvconform.config.settings import Settings, with_preset
from kvconform.core.errors import UsageError
from kvconform.core.redaction import REMOVED, secrets_in
from kvconform.coverage.aim import Aim
from kvconform.process.supervisor import ChildLost, Launch, Supervisor
from kvconform.protocols import WorkerKind
from kvconform.results.messages import (
    Found,
    HarnessError,
    Job,
    Message,
    QuestionForBase,
    ReadLines,
    Reducing,
    Replay,
    Scaled,
    SubjectInfo,
    Work,
    WrongUsage,
    returned_in,
)


def _cases_in(message: Message) -> list[dict[str, Any]]:
    match message:
        case Reducing(found=found):
            return [found.case]
        case Found(scaled=Scaled(case=scaled)):
            return [message.case, scaled]
        case Found() | QuestionForBase():
            return [message.case]
    return []


class SubjectProcess:
    def __init__(self, settings: Settings, supervisor: Supervisor, **launch: Any) -> None:
        """`launch` has changes to the `Launch` that the settings describe."""
        self._changes = launch
        self._settings = with_preset(settings)
        self._supervisor = supervisor
        self._probes, self._run = True, secrets.token_hex(4)
        self.lost_in_probing: list[dict[str, Any]] = []
        """The case in which it died or hung while it was probed, if it did."""
        self._asked = self
        self._by_block_size: dict[int, SubjectProcess] = {}

    @cached_property
    def _launch(self) -> Launch:
        settings = self._settings
        paths: list[Path] = []
        if settings.family in ("vllm", "ascend") and sys.platform != "linux":
            raise UsageError(
                f"{settings.subject_name} needs Linux, because vLLM's connectors use /dev/shm and "
                "/proc. Run kvconform in a Linux container, such as python:3.12"
            )
        if settings.family != "reference":
            paths = plugins.import_paths(settings.subject_name, settings.vllm, settings.stack)
        config = settings.model.config
        is_on_the_hub = settings.serve or (config and not config.is_absolute())
        env = {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")} if is_on_the_hub else {}
        around = Environment(env=env | settings.env, files=settings.files, service=settings.service)
        logs = settings.out.absolute() / "logs"
        launch = Launch(settings.device_name, tuple(paths), around, settings.home, logs)
        code: dict[str, Any] = {
            "twins": (*settings.twins.items(),),
            "renamed": (*settings.renamed.items(),),
        }
        return dataclasses.replace(launch, **code | self._changes)

    @cached_property
    def _choice(self) -> plugins.SubjectChoice:
        settings = self._settings
        if REMOVED in secrets_in(settings.kv_transfer_config):
            raise UsageError(
                f"a secret of the connector's config is {REMOVED}, as in every saved case. Give "
                "the whole config as --kv-transfer-config, in --serve, or in kvconform.toml"
            )
        return plugins.SubjectChoice(
            name=settings.subject_name,
            kv_transfer_config=settings.kv_transfer_config,
            claims=settings.claims,
            checks=settings.checks,
            reset_hook=settings.reset_hook,
            fault_hook=settings.fault_hook,
            model=settings.model,
            deployment=settings.deployment,
            has_services=bool(settings.service),
            capabilities=settings.capabilities,
            lossy=settings.lossy,
            scratch_store=settings.scratch_store,
            leave_out=settings.leave_out,
            twins=settings.twins,
            renamed=settings.renamed,
            pinned=settings.setup,
        )

    def for_block_size(self, size: int | None) -> "SubjectProcess":
        """The process for this block size. It is a separate one if a server accepts only one
        size."""
        if size is None or size not in self.info.other_block_sizes:
            return self
        if size not in self._by_block_size:
            model = self._settings.model.model_copy(update={"block_size": size})
            settings = self._settings.model_copy(update={"model": model})
            launch = self._changes | {"role": f"{self._launch.role}-blocks-of-{size}"}
            self._by_block_size[size] = SubjectProcess(settings, self._supervisor, **launch)
        return self._by_block_size[size]

    def ask(
        self, work: Work, aim: Aim | None = None, block_size: int | None = None
    ) -> Iterator[Message]:
        if isinstance(work, Replay):
            block_size = work.case.get("setup", {}).get("groups", [{}])[0].get("block_size")
        self._asked = self.for_block_size(block_size)
        for message in self._asked._ask(work, aim):
            if self._asked is not self:
                groups = self.info.space.groups_with(block_size or 0)
                for case in _cases_in(message):  # there it is a default, which reducing drops
                    case.setdefault("setup", {}).setdefault("groups", groups)
            yield message

    def _ask(self, work: Work | None = None, aim: Aim | None = None) -> Iterator[Message]:
        worker: WorkerKind = "fast" if self._settings.worker == "fast" else "real"
        job = Job(
            subject=self._choice,
            run=self._run,
            work=work,
            probe=self._probes,
            aim=aim or Aim(),
            worker=worker,
        )
        for message in self._supervisor.ask(self._launch, job, self._settings.watchdog):
            if isinstance(message, SubjectInfo) and "info" in vars(self):
                self.info = message  # it may have lost a feature since
            yield message
        if isinstance(message, WrongUsage):
            raise UsageError(message.text)

    def tell(self, text: str) -> None:
        self._supervisor.tell(self._asked._launch, text)

    @cached_property
    def info(self) -> SubjectInfo:
        cannot = f"cannot load {self._settings.subject_name}"
        try:
            messages = list(self._ask())
        except ChildLost as lost:
            if not (lost.found and self._probes):
                raise UsageError(f"{cannot}: {lost}") from None
            self._probes, self.lost_in_probing = False, [lost.found.case]
            return self.info
        if isinstance(messages[-1], HarnessError):
            raise UsageError(f"{cannot}: an error in the harness:\n{messages[-1].text}")
        return [message for message in messages if isinstance(message, SubjectInfo)][-1]


def with_the_lines_read(settings: Settings, supervisor: Supervisor) -> Settings:
    """The settings with the subject that their `vllm serve` lines come to on their release."""
    if not settings.serve or settings.deployment:
        return settings
    try:
        messages = list(SubjectProcess(settings, supervisor)._ask(ReadLines(lines=settings.serve)))
    except ChildLost as lost:
        raise UsageError(f"cannot read the `vllm serve` line: {lost}") from None
    if isinstance(error := messages[-1], HarnessError):
        raise RuntimeError(f"an error while reading the `vllm serve` line:\n{error.text}")
    return settings.deployed_as(Deployment(**returned_in(messages)))
