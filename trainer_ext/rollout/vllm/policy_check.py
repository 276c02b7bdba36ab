"""Check that vLLM serves the trainer's policy: the same base, and every part of the adapter."""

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
from ...parallel.fsdp_layers import unsharded_per_layer
from ...parallel.fsdp_shard import is_sharded
from ...scoring.forward import ScoringOptions, score_completions
from ...scoring.mismatch import token_kl
from ..sequence import Sequence, derive_seed

PROBE_SEQUENCES = 8
PROBE_TOKENS = 32
MAX_KL = 0.05  # Rounding gives about 0.002 between vLLM and a trainer.
MIN_EFFECT = 0.1  # A perturbation must move the mean log-prob by this, plus four times the rounding noise.
NOISE_SCALES = [2.0**power for power in range(-8, 8)]


class Probe(NamedTuple):
    """A prompt with each of vLLM's completions, and its log-probs of those."""

    input_ids: Tensor
    logprobs: Tensor


@dataclass
class PolicyCheck:
    """`complete` has vLLM complete sequences with the model's current adapter. Every process makes every call."""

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
        for target in self._factors():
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
                    f"{self.title} loads the adapter and does not apply its {target} part. That version or backend"
                    " lacks LoRA there for this model. Leave it out of the LoRA targets, or leave `use_vllm` out."
                )

    def require_same_policy(self) -> Probe:
        """Raise unless the KL on a few fresh completions is within the limit."""
        probe = self._probe()
        self.require_kl(token_kl(self._logprobs(probe) - probe.logprobs).mean().item())
        return probe

    def require_kl(self, kl: float) -> None:
        if not kl < MAX_KL:
            raise ServerError(
                f"{self.title} does not serve the trainer's policy: their KL is {kl:.3g}, and the limit is {MAX_KL}."
                f" {self.advice}"
            )

    def _factors(self) -> dict[str, list[Tensor]]:
        """Return this process's part of each LoRA B, by target module."""
        factors = defaultdict(list)
        for name, layer in self.model.named_modules():
            if isinstance(layer, LoraLayer) and "default" in layer.lora_B:
                weight = layer.lora_B["default"].weight.detach()
                target = name.replace(".base_layer", "").rpartition(".")[2]
                factors[target].append(weight.to_local() if is_sharded(weight) else weight)
        return factors

    @contextmanager
    def _perturbed(self, scales: dict[str, float]) -> Iterator[None]:
        factors = self._factors()
        with ExitStack() as stack:
            for target, scale in scales.items():
                generator = torch.Generator().manual_seed(0)
                for factor in factors[target]:
                    original = factor.to("cpu", copy=True)
                    stack.callback(factor.copy_, original)
                    factor.copy_(original + scale * torch.randn(original.shape, generator=generator))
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
        return (self._logprobs(probe) - probe.logprobs).abs().mean()

    @torch.no_grad()
    def _logprobs(self, probe: Probe) -> Tensor:
        """Score a probe. FSDP needs every process for a forward, and all take the first one's result."""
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
