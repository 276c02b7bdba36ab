"""`use_vllm`: a server gets the adapter for each generation batch, once it has shown that it serves our policy."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from peft import LoraConfig
from torch import Tensor

from ..export.vllm import write_for_vllm
from ..layers.experts import experts_modules
from ..layers.lora import ParamWrapper
from ..messages import InputError, ServerError, say_once
from ..rollout.sampling import Row, Sampling, row_key
from ..rollout.server import Server
from ..update.forward import score

PROBE_ROWS, PROBE_TOKENS = 8, 32
MOST_KL = 0.05  # Rounding gives about 0.002 between vLLM and a trainer.


def server_for(given: dict[str, Any], how: Sampling) -> Server:
    """From a trainer's arguments. It waits until the server is up."""
    args, held = given["args"], getattr(given["model"], "peft_config", {})
    if args.vllm_mode != "server":
        raise InputError(
            "`use_vllm` needs vllm_mode=server. A colocated vLLM would hold a second copy of the weights: leave"
            " `use_vllm` out, and rollouts run on the trainer's."
        )
    if not isinstance(given["peft_config"] or held.get("default"), LoraConfig):
        raise InputError("`use_vllm` sends the server a LoRA adapter. Set `peft_config` or `use_peft`.")
    clashes = {
        "rollout_func": given["rollout_func"],
        "expert_parallel_size": getattr(args, "expert_parallel_size", 1) > 1,
        "kv_cache_dtype": getattr(args, "kv_cache_dtype", "auto") != "auto",
    }
    if name := next((name for name, present in clashes.items() if present), None):
        raise InputError(f"`use_vllm` does not work with `{name}`.")
    if how.temperature != 1 and (how.greedy or replace(how, temperature=1.0, stop_tokens=()) != Sampling()):
        raise InputError(
            "With `use_vllm`, a temperature other than 1 needs plain sampling, with no top_k, top_p, min_p, penalty or"
            " suppressed token: vLLM's log-probs include all of these or none."
        )
    url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
    if not re.fullmatch(r"https?://[^\s/]\S*", url):
        raise InputError(f"vllm_server_base_url must be like http://host:8000, not {url!r}.")
    server = Server(url.rstrip("/"), args.vllm_server_timeout)
    server.wait()
    return server


class Served:
    def __init__(self, server: Server, model: Any, output_dir: str, accelerator: Any) -> None:
        self.server, self.model, self.folder, self.accelerator = server, model, Path(output_dir).absolute(), accelerator
        # vLLM returns routes for dense layers too.
        self.expert_layers = [int(re.findall(r"\d+", name)[0]) for name, _ in experts_modules(model)]
        self.adapter, self.checked = "", False

    @contextmanager
    def policy(self, prompt: tuple[int, ...], how: Sampling) -> Iterator[None]:
        """Within this the server holds today's adapter. Every process enters it."""
        with ExitStack() as stack:
            name = ""
            if self.accelerator.is_main_process:
                if not self.checked:
                    self._check(prompt, replace(how, stop_tokens=(), min_new_tokens=0))
                name, self.checked = stack.enter_context(self._loaded()), True
            (self.adapter,) = broadcast_object_list([name])
            yield
            self.accelerator.wait_for_everyone()

    def roll_out(self, rows: list[Row], how: Sampling) -> None:
        self.server.roll_out(self.adapter, rows, how, self.expert_layers)

    @contextmanager
    def _loaded(self) -> Iterator[str]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="for-vllm-", dir=self.folder) as place:
            folder, base = Path(place), self.model.get_base_model()
            write_for_vllm(base, self.model.peft_config["default"], base.name_or_path, folder)
            for path in (folder, *folder.iterdir()):  # The server may run as another user.
                path.chmod(self.folder.stat().st_mode & (0o777 if path.is_dir() else 0o666))
            self.server.load(folder)
            yield folder.name
            self.server.unload(folder.name)

    def _check(self, prompt: tuple[int, ...], how: Sampling) -> None:
        """A new adapter changes nothing, so the experts' is disturbed until the server must show that it applies it."""
        ids, theirs = self._probe(prompt, how)
        before = self._logprobs(ids, theirs.shape[1], how)
        gaps = before - theirs
        if not (kl := (gaps.expm1() - gaps).mean()) < MOST_KL:
            mode = "raw_logprobs" if how.temperature == 1 else "processed_logprobs"
            raise ServerError(
                f"The vLLM server at {self.server.url} does not serve the trainer's policy: their KL is {kl:.3g}, and"
                f" the limit is {MOST_KL}. It needs the same model and weight format, and --logprobs-mode {mode}."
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
                f"The vLLM server at {self.server.url} loads the adapter and does not apply its experts' part. That"
                " version or MoE backend lacks expert LoRA for this model."
            )
        say_once("The experts' adapter barely moves the output, so it is not known whether the server applies it.")

    def _expert_factors(self) -> list[Tensor]:
        wrappers = (each for each in self.model.modules() if isinstance(each, ParamWrapper))
        return [each.lora_B["default"].weight.data for each in wrappers if "default" in each.lora_B]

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
        """Prompts with the server's samples, and its log-probs of those."""
        rows = [Row(prompt[-4 * PROBE_TOKENS :], row_key("probe", index), PROBE_TOKENS) for index in range(PROBE_ROWS)]
        with self._loaded() as name:
            self.server.roll_out(name, rows, how, [])
        length = min(len(row.tokens) for row in rows)
        ids = torch.tensor([[*row.prompt, *row.tokens[:length]] for row in rows], device=self.model.device)
        if ids.max() >= len(self.model.get_input_embeddings().weight):
            raise ServerError(f"The vLLM server at {self.server.url} serves a model with another vocabulary.")
        return ids, torch.tensor([row.logprobs[:length] for row in rows])

    @torch.no_grad()
    def _logprobs(self, ids: Tensor, completion: int, how: Sampling) -> Tensor:
        training = self.model.training
        try:
            mask = torch.ones_like(ids)
            return score(
                self.model.eval(), ids, mask, completion, pack=False, temperature=how.temperature
            ).logprobs.cpu()
        finally:
            self.model.train(training)
