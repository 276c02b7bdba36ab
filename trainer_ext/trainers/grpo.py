"""TRL's GRPO trainer, with rollouts from our engine and an update on the same experts."""

import inspect
from collections.abc import MutableMapping
from statistics import fmean
from typing import Any

import torch
import trl
from torch import Tensor, nn

from ..configs import GRPOConfig
from ..data.chat_template import ChatTemplate
from ..data.convert import convert_chat_prompts
from ..errors import InputError
from ..layers.experts import expert_group_of, has_experts
from ..log import log_once
from ..models.inspection import base_model, context_length, vocab_size_of
from ..models.patch import patch_model
from ..rollout.backend import EngineBackend, RolloutBackend
from ..rollout.options import explicit_options, max_tokens_for, rollout_options, sampling_params, validate_prompts
from ..rollout.sequence import SamplingParams
from ..rollout.vllm.backend import VLLMBackend
from ..rollout.vllm.colocate import VLLMColocatedEngine
from ..rollout.vllm.server import VLLMServerClient
from ..scoring.forward import ScoringOptions, can_pack
from ..scoring.fused_lm_head import add_fused_lm_head
from .checks import without_long_prompts
from .grpo_checks import check_grpo
from .grpo_resume import GRPOResume
from .hf_hooks import bind_arguments, default_output_dir
from .importance_sampling import ImportanceWeights
from .microbatches import ROUTES, Batch, regroup_by_prompt
from .mismatch import log_mismatch, loss_mask, usable_logprobs
from .policy import RoutedPolicy
from .reporting import print_completions
from .rollouts import GenerationBatch
from .vllm_setup import check_for_vllm, colocate, connect


class GRPOTrainer(GRPOResume, trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, with the same meaning."""

    # TRL's attributes that are set again here.
    train_dataset: Any
    eval_dataset: Any
    eos_token_ids: list[int]
    _buffered_inputs: list[Batch] | None

    _memory_advice = (
        "per_device_train_batch_size (and raise gradient_accumulation_steps), max_completion_length or the LoRA rank"
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = bind_arguments(trl.GRPOTrainer.__init__, args, kwargs)
        config = given["args"] or GRPOConfig(default_output_dir(given["model"], "GRPO"))
        given["args"] = config
        params = check_grpo(config, given)
        given["train_dataset"] = convert_chat_prompts(given["train_dataset"], "The training dataset")
        given["eval_dataset"] = convert_chat_prompts(given["eval_dataset"], "The evaluation dataset")
        use_vllm = config.use_vllm
        if use_vllm:
            check_for_vllm(given, params)
        server = connect(config) if use_vllm and config.vllm_mode == "server" else None
        try:
            # TRL's own vLLM integration, which sends whole weights, stays off for the whole run.
            config.use_vllm = False
            self._load_and_init(trl.GRPOTrainer.__init__, given, truncation_side="left", padding_side="left")
        finally:
            config.use_vllm = use_vllm

        self._template = ChatTemplate(self.processing_class, self.chat_template)
        add_fused_lm_head(self.model, self._scoring_options)
        if self.ref_model is not None:
            reference = self.accelerator.unwrap_model(self.ref_model)
            patch_model(reference)
            add_fused_lm_head(reference, lambda: ScoringOptions(self.temperature))
        options = explicit_options(self.generation_config)
        self.generation_options = rollout_options(self.model, options, inherit=not use_vllm)
        params = sampling_params(self.generation_options, vocab_size_of(self.model))
        self.rollout_backend = self._make_backend(params, server)
        self._model_eos_token_ids = self.eos_token_ids
        # TRL counts a completion as truncated unless it ends in one of these.
        self.eos_token_ids = list(dict.fromkeys([*self.eos_token_ids, *params.stop_token_ids]))
        self.num_completions_to_print = 0  # `log` prints them, escaped.
        context = context_length(self.model)
        if use_vllm and config.vllm_mode == "colocate":
            context = config.vllm_max_model_length or context
        self.train_dataset = without_long_prompts(self.train_dataset, "training", context, self._prompt_length)
        self.eval_dataset = without_long_prompts(self.eval_dataset, "evaluation", context, self._prompt_length)

        self._generation_batch = GenerationBatch((), 0)
        self._sampling_policy: RoutedPolicy | None = None  # From the end of a rollout until TRL has scored its batch.
        self._vespo_inputs: dict[str, Tensor] = {}
        self._eval_batches = 0  # Since the last training batch.
        self._micro_step = 0  # Within the optimizer step.

    def _make_backend(self, params: SamplingParams, server: VLLMServerClient | None) -> RolloutBackend:
        args = self.args
        if args.use_vllm:
            vllm = server or colocate(args, self.model, params)
            return VLLMBackend(vllm, self.model, params, args.output_dir, self.accelerator)
        return EngineBackend(
            self.model,
            params,
            kv_cache_dtype=getattr(args, "kv_cache_dtype", "auto"),
            multi_turn=bool(self.tools or self.environment_factories),
            progress=not args.disable_tqdm and self.is_local_process_zero(),
            prefill_runner=lambda: self.layer_graphs.prefill,
        )

    def _scoring_options(self) -> ScoringOptions:
        replay = getattr(self.args, "routing_replay", True)
        return ScoringOptions(self.temperature, replay=replay, layer_runner=self.layer_graphs.update)

    def _prompt_length(self, row: dict[str, Any]) -> int:
        # TRL takes each prompt's tools from the environment that is named here.
        self._batch_environments = [row.get("environment") if self._multi_environment else None]
        return len(self._tokenize_prompts([row["prompt"]])[0][0])

    @property
    def _current_metrics(self) -> MutableMapping[str, list[float]]:
        return self._metrics["train" if self.model.training else "eval"]

    # Rollouts

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[Any, ...]:
        kwargs = {"tools": self.tools or None, **self.chat_template_kwargs}
        return super()._tokenize_prompts([self._template.adapt_prompt(prompt, **kwargs) for prompt in prompts])

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        self._eval_batches = 0 if self.model.training else self._eval_batches + 1
        coordinates = self.args.seed, self.state.global_step, self._step, self._eval_batches
        self._generation_batch = GenerationBatch(coordinates, self.accelerator.process_index * len(prompts))
        one_policy = self.rollout_backend.generation_batch(lambda: self._tokenize_prompts(prompts[:1])[0][0])
        with self.step_timer.apart() as span, one_policy:
            prompt_ids, completion_ids, tool_mask, completions, logprobs, *rest = super()._generate(prompts)
        num_tokens = sum(map(len, completion_ids) if tool_mask is None else map(sum, tool_mask))
        self._current_metrics["rollout/seconds"].append(span.seconds)
        self._current_metrics["rollout/tokens_per_second"].append(num_tokens / span.seconds)

        logprobs = usable_logprobs(logprobs, completion_ids)
        routes = self._generation_batch.routes(prompt_ids, completion_ids)
        self._generation_batch = GenerationBatch(coordinates, 0)
        self._sampling_policy = RoutedPolicy(self.model, routes, None if logprobs is None else self._current_metrics)
        if routes is None and self._scoring_options().replay and has_experts(self.model):
            advice = " vLLM records them with --enable-return-routed-experts." if self.args.use_vllm else ""
            log_once(f"Routing is not replayed, because these rollouts did not record their experts.{advice}")
        return prompt_ids, completion_ids, tool_mask, completions, logprobs, *rest

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        if images and any(images):
            if expert_group_of(self.model).size > 1 or self.args.use_vllm:
                raise InputError("Prompts with images do not work with expert_parallel_size or use_vllm.")
            log_once("Prompts with images generate through transformers' cache, which is slower.")
            completion_ids, *_ = super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
            return completion_ids, [[None] * len(ids) for ids in completion_ids], None
        prompts = validate_prompts(self.model, prompt_ids)
        limits = [max_tokens_for(self.model, prompt, self.generation_options) for prompt in prompts]
        sequences = self._generation_batch.next_turn(prompts, limits)
        self.rollout_backend.complete(sequences)
        # Copies, since TRL extends them in place.
        return [list(each.output_ids) for each in sequences], [list(each.logprobs) for each in sequences], None

    def _get_tool_suffix_ids(self, *args: Any, **kwargs: Any) -> list[int]:
        # TRL drops the first token if it is an EOS. A user's stop id, such as a newline, is part of the template.
        stop_token_ids = self.eos_token_ids
        self.eos_token_ids = self._model_eos_token_ids
        try:
            return super()._get_tool_suffix_ids(*args, **kwargs)
        finally:
            self.eos_token_ids = stop_token_ids

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        result = super()._tool_call_loop(*args, **kwargs)
        self.rollout_backend.finish_turns()
        return result

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if "old_per_token_logps" in batch:
            self._log_mismatch(batch, batch["old_per_token_logps"])
        if self._sampling_policy and self._sampling_policy.routes:
            batch[ROUTES] = self._sampling_policy.routes  # TRL shuffles and splits a list by row, as it does a tensor.
        self._sampling_policy = None
        return batch

    # The update

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._micro_step = 0
        return super().train(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        before = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        if not self.model.training:
            return inputs
        micro_step = self._micro_step
        self._micro_step = 0 if self.accelerator.sync_gradients else micro_step + 1
        if self._buffered_inputs is None or self._buffered_inputs is before or not self._may_regroup():
            return inputs
        index = self._step % self.args.steps_per_generation
        self._buffered_inputs = regroup_by_prompt(
            self._buffered_inputs, micro_step - index, self.args.gradient_accumulation_steps, self.num_iterations
        )
        return self._buffered_inputs[index]

    def _may_regroup(self) -> bool:
        """Return whether the step's gradient is the same whichever rows share a micro-batch."""
        if self.loss_type == "bnpo" or self.top_entropy_quantile < 1 or self._entropy_bonus_enabled:
            return False
        for name in ("compute_loss", "_compute_loss", "training_step"):
            if getattr(getattr(self, name), "__func__", None) is not getattr(GRPOTrainer, name):
                log_once(f"`{name}` is overridden, so it gets TRL's micro-batches, and prompts may run more than once.")
                return False
        return can_pack(base_model(self.model))

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        # TRL scores a new batch with `self.model` twice: as the policy, and as the reference, which routes for itself.
        is_reference = getattr(model, "_adapters_disabled", False) or getattr(model, "active_adapter", None) == "ref"
        if self._sampling_policy and model is self.model and not is_reference:
            model = self._sampling_policy
        return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        has_logprobs = "sampling_per_token_logps" in inputs
        # Unless TRL has scored the batch beforehand, the weights are still those that sampled it.
        is_fresh = has_logprobs and "old_per_token_logps" not in inputs
        policy = RoutedPolicy(model, inputs.get(ROUTES), self._current_metrics if is_fresh else None, reuse_output=True)
        logprobs: Any = inputs.get("old_per_token_logps")
        if is_fresh:
            logprobs = self._policy_logprobs(policy, inputs).detach()
            self._log_mismatch(inputs, logprobs)
        self._vespo_inputs = {}
        if has_logprobs and self.args.vllm_importance_sampling_correction:
            weights = ImportanceWeights.of(self.args, logprobs, inputs["sampling_per_token_logps"], loss_mask(inputs))
            for name, value in weights.metrics(self.accelerator.gather).items():
                self._current_metrics[name].append(value)
            advantages = inputs["advantages"].view(len(inputs["advantages"]), -1)
            self._vespo_inputs = weights.vespo_inputs(advantages)
            inputs = {**inputs, "advantages": weights.weigh(advantages, self.args)}
        return super()._compute_loss(policy, inputs)

    def get_gamma_weights(self, **inputs: Any) -> Tensor:
        return super().get_gamma_weights(**inputs | self._vespo_inputs)

    def _policy_logprobs(self, policy: RoutedPolicy, inputs: Batch) -> Tensor:
        """Make the forward that TRL's loss is about to ask for, and return its log-probs."""
        score = super()._get_per_token_logps_and_entropies
        image_inputs = {name: inputs[name] for name in inspect.signature(score).parameters if name in inputs}
        input_ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        attention_mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        length = inputs["completion_ids"].shape[1]
        return score(policy, input_ids, attention_mask, length, compute_aux_loss=self.aux_loss_enabled, **image_inputs)[
            0
        ]

    def _log_mismatch(self, batch: Batch, logprobs: Tensor) -> None:
        if "sampling_per_token_logps" in batch:
            kl = log_mismatch(self._current_metrics, batch, logprobs, self.accelerator.gather)
            self.rollout_backend.check_mismatch(kl)

    # Evaluation and logs

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super().evaluate(*args, **kwargs)
        # With several datasets, their mean reward ranks the checkpoints.
        names = [key.removesuffix("_runtime") for key in metrics if key.endswith("_runtime")]
        rewards = [metrics[f"{name}_reward"] for name in names if metrics.get(f"{name}_reward") is not None]
        if rewards:
            metrics["eval_reward"] = fmean(rewards)
        return metrics

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self.rollout_backend.same_policy():
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        if self.log_completions and self.accelerator.is_main_process:
            print_completions(self._logs, self.state.global_step, self.args.num_completions_to_print)

    def end(self) -> None:
        backend = self.rollout_backend
        if isinstance(backend, VLLMBackend) and isinstance(backend.vllm, VLLMColocatedEngine):
            self._free_wrapper()
            backend.vllm.close()
        super().end()
