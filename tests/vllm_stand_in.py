"""A loopback server with the routes and fields of vLLM 0.35's `serve`, on stock transformers. It is not vLLM."""

import base64
import copy
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "base"}]})

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if server.fault == "stalls":
            server.closed.wait()
        elif "lora" in self.path and server.fault == "no updates":
            self.answer(404, {"detail": "Not Found"})
        else:
            with server.lock, torch.no_grad():
                self.answer(200, getattr(server, self.path.removeprefix("/v1/"))(**body))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, model, fault=None, processed_logprobs=False):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.fault, self.processed = model.cpu().eval(), fault, processed_logprobs
        self.adapters, self.names, self.lock, self.closed = {}, [], threading.Lock(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.closed.set()
        self.shutdown()
        super().server_close()

    def load_lora_adapter(self, lora_name, lora_path):
        config = json.loads(Path(lora_path, "adapter_config.json").read_bytes())
        tensors, model = load_file(Path(lora_path, "adapter_model.safetensors")), copy.deepcopy(self.model)
        for key in (key for key in tensors if key.endswith(".lora_A.weight")):
            change = tensors[key.replace("lora_A", "lora_B")] @ tensors[key] * config["lora_alpha"] / config["r"]
            path = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            if ".experts." not in path:
                model.get_parameter(f"{path}.weight").add_(change)
            elif self.fault != "drops experts":
                owner, expert, name = path.rsplit(".", 2)
                stack = model.get_submodule(owner)
                gate, up = stack.gate_up_proj[int(expert)].chunk(2)
                {"gate_proj": gate, "up_proj": up, "down_proj": stack.down_proj[int(expert)]}[name].add_(change)
        self.adapters[lora_name] = model
        self.names.append(lora_name)

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def completions(self, model, prompt, max_tokens, seed, temperature, stop_token_ids, **_):
        model, noise, tokens, scores = self.adapters[model], torch.Generator().manual_seed(seed), [], []
        # Layers with no experts stay zero.
        routes = np.zeros((len(prompt) + max_tokens, len(model.model.layers), model.config.num_experts_per_tok), "u1")
        new, at, cache = prompt, 0, None

        def record(index):
            return lambda _, inputs: routes[at : at + len(new), index].__setitem__(..., inputs[1].numpy())

        layers = [(index, layer.mlp) for index, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "experts")]
        hooks = [mlp.experts.register_forward_pre_hook(record(index)) for index, mlp in layers]
        while len(tokens) < max_tokens and not (tokens and tokens[-1] in stop_token_ids):
            out = model(torch.tensor([new]), past_key_values=cache, use_cache=True)
            logits, cache, at = out.logits[0, -1], out.past_key_values, at + len(new)
            new = torch.multinomial((logits / temperature).softmax(0), 1, generator=noise).tolist()
            tokens += new
            scores += (logits / temperature if self.processed else logits).log_softmax(0)[new].tolist()
        for hook in hooks:
            hook.remove()
        np.save(saved := io.BytesIO(), routes[:at])
        reason = "abort" if self.fault == "aborts" else "stop" if tokens[-1] in stop_token_ids else "length"
        choice = {"token_ids": tokens, "logprobs": {"token_logprobs": scores}, "finish_reason": reason}
        return {"choices": [{**choice, "routed_experts": base64.b64encode(saved.getvalue()).decode()}]}
