"""`use_vllm`: vLLM gets the adapter for each generation batch, once it has shown that it serves our policy."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from accelerate.utils import broadcast_object_list

from ..export.vllm import write_for_vllm
from ..layers.experts import experts_modules
from ..rollout.colocated import Colocated
from ..rollout.sampling import Row, Sampling
from ..rollout.server import Server
from .mismatch import has_dropout
from .policy_check import MAX_KL, PolicyCheck
from .sharded import whole_adapter


def _from_first(value: Any) -> Any:
    return broadcast_object_list([value])[0]


class Served:
    """Every process makes every call. The first speaks for all to a server, and each has its own colocated engine."""

    def __init__(self, server: Server | Colocated, model: Any, output_dir: str, accelerator: Any) -> None:
        self.server, self.model, self.folder, self.accelerator = server, model, Path(output_dir).absolute(), accelerator
        # vLLM returns routes for dense layers too.
        self.expert_layers = [int(re.findall(r"\d+", name)[0]) for name, _ in experts_modules(model)]
        self.adapter = ""
        self.check: PolicyCheck | None = None
        self._held: ExitStack | None = None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Within this the adapter does not change, so it is sent at most once."""
        if self._held:
            yield
            return
        try:
            with ExitStack() as self._held:
                yield
        finally:
            self._held, self.adapter = None, ""

    @contextmanager
    def policy(self, some_prompt: Callable[[], list[int]], how: Sampling) -> Iterator[None]:
        """Within this vLLM holds today's adapter."""
        if self.check is None:
            check = self._policy_check(tuple(some_prompt()), how)
            check.run()
            self.check = check
        with self.unchanged():
            assert self._held
            self.adapter = self.adapter or self._held.enter_context(self._loaded())
            yield

    def roll_out(self, rows: list[Row], how: Sampling) -> None:
        self.server.roll_out(self.adapter, rows, how, self.expert_layers)

    @contextmanager
    def _loaded(self) -> Iterator[str]:
        own = isinstance(self.server, Colocated)
        sends, name = own or self.accelerator.is_main_process, ""
        with ExitStack() as stack:
            with whole_adapter(self.model, sends):
                if sends:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    folder = Path(stack.enter_context(TemporaryDirectory(prefix="for-vllm-", dir=self.folder)))
                    self._write(folder)
                    self.server.load(folder)
                    name = folder.name
            yield name if own else _from_first(name)
            self.accelerator.wait_for_everyone()
            if sends:
                self.server.unload(name)

    def _write(self, folder: Path) -> None:
        base = self.model.get_base_model()
        write_for_vllm(base, self.model.peft_config["default"], base.name_or_path, folder)
        for path in (folder, *folder.iterdir()):  # A server may run as another user.
            path.chmod(self.folder.stat().st_mode & (0o777 if path.is_dir() else 0o666))

    def require_same_policy(self, kl: float) -> None:
        """Stop the run if the KL on a batch's fresh tokens has passed the start-up limit."""
        if kl < MAX_KL or self.check is None:
            return
        if self.model.training and has_dropout(self.model):
            # Dropout alone can explain it, so measure again without.
            self.check.require_same_policy()
        else:
            self.check.require_kl(kl)

    def _policy_check(self, prompt: tuple[int, ...], params: Sampling) -> PolicyCheck:
        def complete(rows: list[Row]) -> list[Row]:
            with self._loaded() as name:
                if self.accelerator.is_main_process:
                    self.server.roll_out(name, rows, replace(params, stop_tokens=(), min_new_tokens=0), [])
                return _from_first(rows)

        advice = "It needs the same model and weight format"
        if isinstance(self.server, Server):
            advice += f", and --logprobs-mode {'raw_logprobs' if params.temperature == 1 else 'processed_logprobs'}"
        return PolicyCheck(self.model, self.server.title, f"{advice}.", complete, prompt, params.temperature)
