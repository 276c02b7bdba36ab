"""Rollouts from `vllm serve`, over its HTTP interface. TRL's client sends only whole weights, and never times out."""

import base64
import io
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import torch

from ..messages import ServerError
from .sampling import Row, Sampling

REQUESTS_AT_ONCE = 512
HOW_TO_START = (
    "Start it with `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --enable-lora --max-lora-rank RANK`, where it"
    " can read output_dir."
)


def sampling_fields(row: Row, how: Sampling) -> dict[str, Any]:
    """Under vLLM's names. It fills whatever is left out from the model's own generation config."""
    return {
        "max_tokens": row.limit, "seed": row.key, "temperature": 0 if how.greedy else how.temperature,
        "top_k": how.top_k, "top_p": how.top_p, "min_p": how.min_p, "repetition_penalty": how.repetition_penalty,
        "frequency_penalty": 0, "presence_penalty": 0, "min_tokens": min(how.min_new_tokens, row.limit),
        "ignore_eos": True, "stop_token_ids": list(how.stop_tokens), "logprobs": 0,
        "logit_bias": dict.fromkeys(how.suppress_tokens, -100) or None,
    }  # fmt: skip


def fill_row(row: Row, tokens: Any, logprobs: Any, ending: str, routes: Any, expert_layers: list[int]) -> None:
    """`routes` are vLLM's [tokens, layers, K], for the prompt and for dense layers too, or None."""
    if ending not in ("stop", "length"):
        raise ValueError(f"it ended with {ending!r}")
    row.tokens, row.logprobs = list(tokens), list(logprobs)
    if expert_layers and routes is not None:
        row.routes.append(torch.from_numpy(routes[sum(map(len, row.routes)) :, expert_layers].astype(np.int16)))


@dataclass(frozen=True)
class Server:
    url: str
    timeout: float

    @property
    def title(self) -> str:
        return f"The vLLM server at {self.url}"

    def wait(self) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                self._ask("/v1/models", None, max(0.1, deadline - time.monotonic()))
                return
            except ServerError as error:
                if isinstance(error.__cause__, HTTPError) or time.monotonic() >= deadline:
                    raise
            time.sleep(min(1, self.timeout / 10))

    def load(self, folder: Path) -> None:
        """The adapter takes the folder's name. vLLM caches keys by name and path, so neither may be used twice."""
        self._ask("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)}, self.timeout)

    def unload(self, name: str) -> None:
        self._ask("/v1/unload_lora_adapter", {"lora_name": name}, self.timeout)

    def roll_out(self, adapter: str, rows: list[Row], how: Sampling, expert_layers: list[int]) -> None:
        """As the engine's `roll_out`. Rows get routes if the server returns them."""
        pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        try:
            for done in as_completed([pool.submit(self._complete, adapter, row, how, expert_layers) for row in rows]):
                done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(self, adapter: str, row: Row, how: Sampling, expert_layers: list[int]) -> None:
        request = {**sampling_fields(row, how), "model": adapter, "prompt": row.prompt, "return_token_ids": True}
        answer = self._ask("/v1/completions", {**request, "watermarking": False}, self.timeout)
        try:
            choice = json.loads(answer)["choices"][0]
            routes = np.load(io.BytesIO(base64.b64decode(text))) if (text := choice.get("routed_experts")) else None
            scores = choice["logprobs"]["token_logprobs"]
            fill_row(row, choice["token_ids"], scores, choice["finish_reason"], routes, expert_layers)
        except (ValueError, LookupError, TypeError) as error:
            raise ServerError(f"{self.title} gave no usable completion: {error!r}.") from error

    def _ask(self, path: str, body: dict[str, Any] | None, timeout: float) -> bytes:
        request = Request(self.url + path, body and json.dumps(body).encode(), {"Content-Type": "application/json"})  # type: ignore[arg-type]
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=timeout) as response:
                return response.read()
        except HTTPError as error:
            said = error.read(500).decode(errors="replace")
            advice = "Set VLLM_API_KEY." if error.code == 401 else HOW_TO_START * ("lora" in path)
            raise ServerError(f"{self.title} refused {path}: {error.code} {said} {advice}") from error
        except (OSError, HTTPException) as error:
            raise ServerError(
                f"{self.title} did not answer {path}: {error}. If it is only slow, raise"
                f" vllm_server_timeout from {self.timeout:g} seconds. If it is down: {HOW_TO_START}"
            ) from error
