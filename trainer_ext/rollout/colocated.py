"""Rollouts from a vLLM engine in this process. It reads its own copy of the weights, and gets only adapters."""

import inspect
import math
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache

from ..messages import ServerError
from .sampling import Row, Sampling
from .vllm_protocol import fill_row, sampling_fields


class Colocated:
    """Has `Server`'s methods. `options` are those of `vllm.LLM`."""

    title = "The colocated vLLM"

    def __init__(self, **options: Any) -> None:
        from vllm import LLM

        if "enable_extensible_kv_cache" in inspect.signature(LLM).parameters:
            options["enable_extensible_kv_cache"] = False  # It would cap torch's allocator for the trainer too.
        clear_device_cache()
        self.llm = LLM(enable_lora=True, distributed_executor_backend="external_launcher", **options)
        self.sleeps, self.loads = bool(options.get("enable_sleep_mode")), 0
        self.max_model_len = options.get("max_model_len")
        self.requests: dict[str, Any] = {}
        self._rest()

    def load(self, folder: Path) -> None:
        """vLLM takes a number that it has seen for the same adapter, so each gets a new one."""
        from vllm.lora.request import LoRARequest

        if self.sleeps:
            clear_device_cache()  # vLLM cannot use what torch keeps from the update.
            self.llm.wake_up()
        self.loads += 1
        self.requests[folder.name] = request = LoRARequest(folder.name, self.loads, str(folder))
        self.llm.llm_engine.add_lora(request)

    def unload(self, name: str) -> None:
        self.llm.llm_engine.remove_lora(self.requests.pop(name).lora_int_id)
        self._rest()

    def close(self) -> None:
        """Its process groups must go before the trainer's, or it fails over them as Python exits."""
        self.llm.llm_engine.engine_core.shutdown()

    def _rest(self) -> None:
        if self.sleeps:
            self.llm.sleep(level=1)  # Level 2 would discard the weights, and nobody sends them again.

    def roll_out(self, adapter: str, rows: list[Row], how: Sampling, expert_layers: list[int]) -> None:
        from vllm import SamplingParams

        # A tool's result can take a later turn's prompt past the limit. That turn stays empty, and ends the episode.
        rows = [row for row in rows if len(row.prompt) < (self.max_model_len or math.inf)]
        prompts = [{"prompt_token_ids": list(row.prompt)} for row in rows]
        settings = [SamplingParams(**sampling_fields(row, how), detokenize=False) for row in rows]
        results = self.llm.generate(prompts, settings, lora_request=self.requests[adapter], use_tqdm=False)
        for row, (answer,) in zip(rows, (result.outputs for result in results), strict=True):
            try:
                scores = [top[token].logprob for token, top in zip(answer.token_ids, answer.logprobs, strict=True)]
                fill_row(row, answer.token_ids, scores, answer.finish_reason, answer.routed_experts, expert_layers)
            except (ValueError, LookupError, TypeError) as error:
                raise ServerError(f"{self.title} gave no usable completion: {error!r}.") from error
