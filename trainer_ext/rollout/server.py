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


@dataclass(frozen=True)
class Server:
    url: str
    timeout: float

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
        # vLLM fills whatever is left out from the model's own generation config.
        request = {
            "model": adapter, "prompt": row.prompt, "max_tokens": row.limit, "seed": row.key,
            "temperature": 0 if how.greedy else how.temperature, "top_k": how.top_k, "top_p": how.top_p,
            "min_p": how.min_p, "repetition_penalty": how.repetition_penalty, "frequency_penalty": 0,
            "presence_penalty": 0, "watermarking": False, "min_tokens": min(how.min_new_tokens, row.limit),
            "ignore_eos": True, "stop_token_ids": how.stop_tokens,
            "logit_bias": dict.fromkeys(how.suppress_tokens, -100) or None, "logprobs": 0, "return_token_ids": True,
        }  # fmt: skip
        answer = self._ask("/v1/completions", request, self.timeout)
        try:
            choice = json.loads(answer)["choices"][0]
            row.tokens, row.logprobs = list(choice["token_ids"]), list(choice["logprobs"]["token_logprobs"])
            if choice["finish_reason"] not in ("stop", "length"):
                raise ValueError(f"it ended with {choice['finish_reason']!r}")
            if expert_layers and (encoded := choice.get("routed_experts")):
                routes = np.load(io.BytesIO(base64.b64decode(encoded)))[:, expert_layers].astype(np.int16)
                row.routes.append(torch.from_numpy(routes[sum(map(len, row.routes)) :]))
        except (ValueError, LookupError, TypeError) as error:
            raise ServerError(f"The vLLM server at {self.url} gave no usable completion: {error!r}.") from error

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
            raise ServerError(f"The vLLM server at {self.url} refused {path}: {error.code} {said} {advice}") from error
        except (OSError, HTTPException) as error:
            raise ServerError(
                f"The vLLM server at {self.url} did not answer {path}: {error}. If it is only slow, raise"
                f" vllm_server_timeout from {self.timeout:g} seconds. If it is down: {HOW_TO_START}"
            ) from error
