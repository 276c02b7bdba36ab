"""Check that vLLM serves the trainer's policy: the same base, and the adapter on every target module."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from accelerate.utils import broadcast_object_list
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor

from ...errors import ServerError
from ...log import log_once
from ...parallel.fsdp import is_sharded, unsharded_per_layer
from ...scoring.forward import ScoringOptions, score_completions
from ...scoring.mismatch import token_kl
from ..sequence import Sequence, derive_seed

# 256 sampled tokens steady the mean KL at little cost. The prompt is cut to four times the completion.
PROBE_SEQUENCES = 8
PROBE_TOKENS = 32
MAX_KL = 0.05  # Rounding gives about 0.002 between vLLM and a trainer.
MIN_EFFECT = 0.1  # A perturbation must move the mean log-prob by this, plus four times the rounding noise.
NOISE_SCALES = [2.0**power for power in range(-8, 8)]  # The smallest that has the effect is used.


class Probe(NamedTuple):
    """The prompt with each of vLLM's completions, and vLLM's log-probs of the completions' tokens."""

    input_ids: Tensor
    logprobs: Tensor


@dataclass
class PolicyCheck:
    """Compares vLLM's log-probs with the trainer's. Every rank must make every call.

    Attributes:
        title: What the errors call the server or the engine.
        advice: What the error for a high KL tells the user to do.
        complete: Has vLLM complete sequences with the model's current adapter.
    """

    model: PeftModel
    title: str
    advice: str
    complete: Callable[[list[Sequence]], list[Sequence]]
    prompt: tuple[int, ...]
    temperature: float

    def run(self) -> None:
        """Check the base, and then each target module. A new adapter changes nothing, so it is perturbed for this."""
        probe = self.require_same_policy()
        unperturbed = self._logprobs(probe)
        min_effect = MIN_EFFECT + 4 * (unperturbed - probe.logprobs).abs().mean()
        scales = {}
        for target in self._lora_b_weights():
            for scale in NOISE_SCALES:
                with self._perturbed({target: scale}):
                    if (self._logprobs(probe) - unperturbed).abs().mean() >= min_effect:
                        scales[target] = scale
                        break
            else:
                log_once(f"The adapter on {target} barely moves the output, so it is not known if vLLM applies it.")
        # Loading an adapter is slow, so the targets are tried one by one only if they fail together.
        with self._perturbed(scales):
            if not scales or self._error(self._probe()) < min_effect / 2:
                return
        for target, scale in scales.items():
            with self._perturbed({target: scale}):
                probe = self._probe()
                error_if_applied = self._error(probe)
            if error_if_applied >= self._error(probe) / 2:
                raise ServerError(
                    f"{self.title} loads the adapter and does not apply it to {target}. That version or backend"
                    " lacks LoRA there for this model. Leave it out of the LoRA targets, or leave `use_vllm` out."
                )

    def require_same_policy(self) -> Probe:
        """Raise unless the KL on a few fresh completions is within the limit."""
        probe = self._probe()
        self.require_kl(token_kl(self._logprobs(probe) - probe.logprobs).mean().item())
        return probe

    def require_kl(self, kl: float) -> None:
        """Raise if `kl` is over the limit, or NaN."""
        if not kl < MAX_KL:
            raise ServerError(
                f"{self.title} does not serve the trainer's policy: their KL is {kl:.3g}, and the limit is {MAX_KL}."
                f" {self.advice}"
            )

    def _lora_b_weights(self) -> dict[str, list[Tensor]]:
        """Return this rank's shard of each LoRA B, by target module."""
        weights = defaultdict(list)
        for name, layer in self.model.named_modules():
            if isinstance(layer, LoraLayer) and "default" in layer.lora_B:
                weight = layer.lora_B["default"].weight.detach()
                target = name.replace(".base_layer", "").rpartition(".")[2]
                weights[target].append(weight.to_local() if is_sharded(weight) else weight)
        return weights

    @contextmanager
    def _perturbed(self, scales: dict[str, float]) -> Iterator[None]:
        """Add Gaussian noise of the given scale to each target's LoRA B, and restore it afterwards."""
        weights = self._lora_b_weights()
        with ExitStack() as stack:
            for target, scale in scales.items():
                generator = torch.Generator().manual_seed(0)
                for weight in weights[target]:
                    original = weight.to("cpu", copy=True)
                    stack.callback(weight.copy_, original)
                    weight.copy_(original + scale * torch.randn(original.shape, generator=generator))
            yield

    def _probe(self) -> Probe:
        prompt = self.prompt[-4 * PROBE_TOKENS :]
        sequences = self.complete(
            [Sequence(prompt, derive_seed("probe", index), PROBE_TOKENS) for index in range(PROBE_SEQUENCES)]
        )
        length = min(len(sequence.output_ids) for sequence in sequences)
        input_ids = torch.tensor(
            [[*sequence.prompt_ids, *sequence.output_ids[:length]] for sequence in sequences], device=self.model.device
        )
        if input_ids.max() >= len(self.model.get_input_embeddings().weight):
            raise ServerError(f"{self.title} serves a model with another vocabulary.")
        return Probe(input_ids, torch.tensor([sequence.logprobs[:length] for sequence in sequences]))

    def _error(self, probe: Probe) -> Tensor:
        """Return the mean absolute difference between the trainer's log-probs and vLLM's."""
        return (self._logprobs(probe) - probe.logprobs).abs().mean()

    @torch.no_grad()
    def _logprobs(self, probe: Probe) -> Tensor:
        """Return the trainer's log-probs of a probe. FSDP needs every rank for a forward, and all take rank 0's."""
        options = ScoringOptions(temperature=self.temperature, pack=False)
        mask = torch.ones_like(probe.input_ids)
        training = self.model.training
        try:
            base = self.model.eval().get_base_model()
            with unsharded_per_layer(base):
                scores = score_completions(base, probe.input_ids, mask, probe.logprobs.shape[1], options)
        finally:
            self.model.train(training)
        return broadcast_object_list([scores.logprobs.cpu()])[0]
