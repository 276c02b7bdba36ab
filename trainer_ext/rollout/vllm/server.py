"""Rollouts from `vllm serve`, over its HTTP interface. TRL's client sends only full weights, and never times out."""

import base64
import io
import os
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
import requests
from requests.adapters import HTTPAdapter
from requests.utils import get_auth_from_url

from ...errors import InputError, ServerError
from ...redaction import redact_url
from ..sequence import SamplingParams, Sequence
from .protocol import sampling_fields, store_completion

MAX_CONCURRENT_REQUESTS = 512  # As many sequences as our own engine decodes together.
HOW_TO_START = (
    "Start it with `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --host 127.0.0.1 --enable-lora --max-lora-rank"
    " RANK`, where it can read output_dir. It loads any path that it is sent, so give it another --host only with"
    " VLLM_API_KEY set on both sides."
)


class VLLMServerClient:
    """A client of one vLLM server. A login in the URL is sent as HTTP basic authentication, and never shown."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = redact_url(url).rstrip("/")
        self.timeout = timeout
        self.title = f"The vLLM server at {self.url}"
        self.session = requests.Session()
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(pool_maxsize=MAX_CONCURRENT_REQUESTS))
        try:
            self.session.get_adapter(requests.Request("GET", url).prepare().url or "")
        except requests.RequestException:
            raise InputError(
                f"vllm_server_base_url must be like http://host:8000, not {self.url!r}. In a login, percent-encode any"
                " character but letters and digits."
            ) from None
        login = get_auth_from_url(url)
        if any(login):
            self.session.auth = login
        elif os.environ.get("VLLM_API_KEY"):
            self.session.auth = _add_api_key

    def wait(self) -> None:
        """Wait until the server answers, for at most `timeout` seconds."""
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                self._request("/v1/models", timeout=max(0.1, deadline - time.monotonic()))
                return
            except ServerError as error:
                unreachable = isinstance(error.__cause__, requests.RequestException)
                if not unreachable or time.monotonic() >= deadline:
                    raise
            time.sleep(min(1, self.timeout / 10))

    def load(self, folder: Path) -> None:
        """Load an adapter under its folder's name. vLLM's prefix cache is keyed by name, so none may be used twice."""
        self._request("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    def unload(self, name: str) -> None:
        self._request("/v1/unload_lora_adapter", {"lora_name": name})

    def complete(self, adapter: str, sequences: list[Sequence], params: SamplingParams, moe_layers: list[int]) -> None:
        """Complete each sequence. They get routes if the server returns them."""
        pool = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)
        try:
            pending = [pool.submit(self._complete, adapter, sequence, params, moe_layers) for sequence in sequences]
            for done in as_completed(pending):
                done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(self, adapter: str, sequence: Sequence, params: SamplingParams, moe_layers: list[int]) -> None:
        request = {"model": adapter, "prompt": sequence.prompt_ids, "return_token_ids": True, "watermarking": False}
        response = self._request("/v1/completions", request | sampling_fields(sequence, params))
        try:
            choice = response.json()["choices"][0]
            encoded = choice.get("routed_experts")
            routes = np.load(io.BytesIO(base64.b64decode(encoded))) if encoded else None
            logprobs = choice["logprobs"]["token_logprobs"]
            store_completion(sequence, choice["token_ids"], logprobs, choice["finish_reason"], routes, moe_layers)
        except (ValueError, LookupError, TypeError) as error:
            raise ServerError(f"{self.title} gave no usable completion: {error!r}.") from error

    def _request(
        self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None
    ) -> requests.Response:
        method = "GET" if body is None else "POST"
        try:
            response = self.session.request(method, self.url + path, json=body, timeout=timeout or self.timeout)
        except requests.RequestException as error:
            raise ServerError(
                f"{self.title} did not answer {path}: {error}. If it is only slow, raise"
                f" vllm_server_timeout from {self.timeout:g} seconds. If it is down: {HOW_TO_START}"
            ) from error
        if response.ok:
            return response
        advice = ""
        if response.status_code == requests.codes.unauthorized:
            advice = "Set VLLM_API_KEY."
        elif "lora" in path:
            advice = HOW_TO_START
        raise ServerError(f"{self.title} refused {path}: {response.status_code} {response.text[:500]} {advice}")


def _add_api_key(request: requests.PreparedRequest) -> requests.PreparedRequest:
    # requests would quote the whole header in its error for a trailing newline.
    request.headers["Authorization"] = f"Bearer {os.environ['VLLM_API_KEY'].strip()}"
    return request
