"""`use_vllm`: vLLM gets the adapter for each generation batch, once it has shown that it serves our policy."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from ..export.vllm import write_for_vllm
from ..layers.experts import experts_modules
from ..layers.lora import ParamWrapper
from ..loading.shard import is_sharded
from ..messages import ServerError, say_once
from ..rollout.colocated import Colocated
from ..rollout.sampling import Row, Sampling, row_key
from ..rollout.server import Server
from ..update.forward import score
from .mismatch import token_kl
from .sharded import whole_adapter

PROBE_ROWS, PROBE_TOKENS = 8, 32
MOST_KL = 0.05  # Rounding gives about 0.002 between vLLM and a trainer.


def _from_first(value: Any) -> Any:
    return broadcast_object_list([value])[0]


class Served:
    """Every process makes every call. The first speaks for all to a server, and each has its own colocated engine."""

    def __init__(self, server: Server | Colocated, model: Any, output_dir: str, accelerator: Any) -> None:
        self.server, self.model, self.folder, self.accelerator = server, model, Path(output_dir).absolute(), accelerator
        # vLLM returns routes for dense layers too.
        self.expert_layers = [int(re.findall(r"\d+", name)[0]) for name, _ in experts_modules(model)]
        self.adapter, self.checked = "", False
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
        if not self.checked:
            self._check(tuple(some_prompt()), replace(how, stop_tokens=(), min_new_tokens=0))
            self.checked = True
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

    def _check(self, prompt: tuple[int, ...], how: Sampling) -> None:
        """A new adapter changes nothing, so the experts' is disturbed until vLLM must show that it applies it."""
        ids, theirs = self._probe(prompt, how)
        before = self._logprobs(ids, theirs.shape[1], how)
        gaps = before - theirs
        if not (kl := token_kl(gaps).mean()) < MOST_KL:
            mode = "raw_logprobs" if how.temperature == 1 else "processed_logprobs"
            flag = f", and --logprobs-mode {mode}" * isinstance(self.server, Server)
            raise ServerError(
                f"{self.server.title} does not serve the trainer's policy: their KL is {kl:.3g}, and the limit is"
                f" {MOST_KL}. It needs the same model and weight format{flag}."
            )
        if not self._expert_factors():
            return
        for size in (2.0**power for power in range(-8, 8)):
            with self._disturbed(size):
                if (self._logprobs(ids, theirs.shape[1], how) - before).abs().mean() < 0.1 + 4 * gaps.abs().mean():
                    continue
                ids, theirs = self._probe(prompt, how)
                applied = self._logprobs(ids, theirs.shape[1], how)
            if (theirs - applied).abs().mean() < (theirs - self._logprobs(ids, theirs.shape[1], how)).abs().mean() / 2:
                return
            raise ServerError(
                f"{self.server.title} loads the adapter and does not apply its experts' part. That"
                " version or MoE backend lacks expert LoRA for this model."
            )
        say_once("The experts' adapter barely moves the output, so it is not known whether vLLM applies it.")

    def _expert_factors(self) -> list[Tensor]:
        wrappers = (each for each in self.model.modules() if isinstance(each, ParamWrapper))
        factors = (each.lora_B["default"].weight.detach() for each in wrappers if "default" in each.lora_B)
        return [each.to_local() if is_sharded(each) else each for each in factors]

    @contextmanager
    def _disturbed(self, size: float) -> Iterator[None]:
        kept, noise = [(b, b.to("cpu", copy=True)) for b in self._expert_factors()], torch.Generator().manual_seed(0)
        try:
            for factor, copy in kept:
                factor.copy_(copy + size * torch.randn(copy.shape, generator=noise))
            yield
        finally:
            for factor, copy in kept:
                factor.copy_(copy)

    def _probe(self, prompt: tuple[int, ...], how: Sampling) -> tuple[Tensor, Tensor]:
        """Prompts with vLLM's samples, and its log-probs of those."""
        rows = [Row(prompt[-4 * PROBE_TOKENS :], row_key("probe", index), PROBE_TOKENS) for index in range(PROBE_ROWS)]
        with self._loaded() as name:
            if self.accelerator.is_main_process:
                self.server.roll_out(name, rows, how, [])
            rows = _from_first(rows)
        length = min(len(row.tokens) for row in rows)
        ids = torch.tensor([[*row.prompt, *row.tokens[:length]] for row in rows], device=self.model.device)
        if ids.max() >= len(self.model.get_input_embeddings().weight):
            raise ServerError(f"{self.server.title} serves a model with another vocabulary.")
        return ids, torch.tensor([row.logprobs[:length] for row in rows])

    @torch.no_grad()
    def _logprobs(self, ids: Tensor, completion: int, how: Sampling) -> Tensor:
        """FSDP needs every process for a forward. All take the first one's result, so that they decide alike."""
        training = self.model.training
        try:
            scored = score(
                self.model.eval(), ids, torch.ones_like(ids), completion, pack=False, temperature=how.temperature
            )
            return _from_first(scored.logprobs.cpu())
        finally:
            self.model.train(training)
