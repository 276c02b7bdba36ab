"""What the trainers that generate share: rollouts from our engine or vLLM, and the routes that the update replays."""

from collections.abc import Callable, MutableMapping
from dataclasses import replace
from typing import Any

import torch

from ..data.chat_template import ChatTemplate
from ..errors import InputError
from ..layers.experts import expert_group_of, has_experts
from ..log import log_once
from ..models.batch_invariance import refuse_batch_invariance, wants_batch_invariance
from ..models.inspection import base_model, context_length, is_batch_invariant, vocab_size_of
from ..rollout.backend import EngineBackend, RolloutBackend
from ..rollout.options import explicit_options, max_tokens_for, rollout_options, sampling_params, validate_prompts
from ..rollout.sequence import SamplingParams
from ..rollout.vllm.backend import VLLMBackend
from ..rollout.vllm.colocate import VLLMColocatedEngine
from ..rollout.vllm.server import VLLMServerClient
from ..scoring.forward import ScoringOptions, can_pack
from .checks import without_long_prompts
from .length_column import row_length, split_length_column
from .microbatches import ROUTES, Batch, regroup_by_prompt, steps_per_generation
from .policy import RoutedPolicy
from .reporting import print_completions
from .rollout_func import recorded_rollout_func
from .rollout_resume import RolloutResume
from .rollouts import GenerationBatch
from .truncation import mask_truncated, truncated_rows, truncation_metrics
from .vllm_setup import check_for_vllm, colocate, connect


class OnlineTrainer(RolloutResume):
    """Goes before one of TRL's trainers that generate, among a trainer's bases."""

    # TRL's attributes that are set again here.
    train_dataset: Any
    eval_dataset: Any
    eos_token_ids: list[int]
    # Those that only TRL's trainers with tools set.
    tools: Any = None
    environment_factories: Any = None
    chat_template: str | None = None
    _multi_environment = False

    _memory_advice = (
        "per_device_train_batch_size (and raise gradient_accumulation_steps), max_completion_length or the LoRA rank"
    )

    def _init_online(self, init: Callable[..., None], given: dict[str, Any], params: SamplingParams) -> None:
        """Run TRL's constructor `init` on the checked arguments `given`, and set up the rollouts."""
        config = given["args"]
        use_vllm = config.use_vllm
        if use_vllm:
            if wants_batch_invariance(getattr(config, "batch_invariant", None), given["model"]):
                refuse_batch_invariance("`use_vllm` samples with vLLM's kernels")
            check_for_vllm(given, params)
        server = connect(config) if use_vllm and config.vllm_mode == "server" else None
        generation_kwargs = config.generation_kwargs
        try:
            self._length_column, config.generation_kwargs = split_length_column(generation_kwargs)
            # TRL's own vLLM integration, which sends whole weights, stays off for the whole run.
            config.use_vllm = False
            self._load_and_init(init, given, truncation_side="left", padding_side="left")
        finally:
            config.use_vllm = use_vllm
            config.generation_kwargs = generation_kwargs

        self._template = ChatTemplate(self.processing_class, self.chat_template)
        turn_end_ids = self._set_up_tools()
        options = explicit_options(self.generation_config)
        self.generation_options = rollout_options(self.model, options, inherit=not use_vllm)
        params = sampling_params(self.generation_options, vocab_size_of(self.model), self._tokenizer)
        params = replace(params, stop_token_ids=tuple(dict.fromkeys([*params.stop_token_ids, *turn_end_ids])))
        self.rollout_backend = self._make_backend(params, server)
        # TRL counts a completion as truncated unless it ends in one of these.
        self.eos_token_ids = list(dict.fromkeys([*self.eos_token_ids, *params.stop_token_ids]))
        self.num_completions_to_print = 0  # `log` prints them, escaped.
        context = context_length(self.model)
        if use_vllm and config.vllm_mode == "colocate":
            context = config.vllm_max_model_length or context
        self._rollout_context = context
        self.train_dataset = without_long_prompts(self.train_dataset, "training", context, self._prompt_length)
        self.eval_dataset = without_long_prompts(self.eval_dataset, "evaluation", context, self._prompt_length)

        # These last from a rollout until TRL has scored its batch.
        self._generation_batch = GenerationBatch((), 0)
        self._sampling_policy: RoutedPolicy | None = None
        self._rows: list[dict[str, Any]] = []
        self._truncated: list[bool] = []
        self._eval_batches = 0  # Since the last training batch.
        self._micro_step = 0  # Within the optimizer step.

    def _set_up_tools(self) -> tuple[int, ...]:
        """Follow TRL's constructor, and return the tokens that end a turn which calls a tool."""
        return ()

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
        """Return TRL's tuple, which in every trainer begins with the prompts' and the completions' ids."""
        self._eval_batches = 0 if self.model.training else self._eval_batches + 1
        coordinates = self.args.seed, self.state.global_step, self._step, self._eval_batches
        self._generation_batch = GenerationBatch(coordinates, self.accelerator.process_index * len(prompts))
        one_policy = self.rollout_backend.generation_batch(lambda: self._tokenize_prompts(prompts[:1])[0][0])
        with self.step_timer.apart() as span, one_policy, recorded_rollout_func(self, self._generation_batch):
            prompt_ids, completion_ids, *rest = self._roll_out(prompts)
        metrics = self._current_metrics
        num_tokens = metrics["completions/mean_length"][-1] * len(prompts)  # TRL counts no tool's results.
        self._log_rollout(span.seconds, num_tokens)
        tool_mask = rest[0] if len(rest) > 1 else None  # RLOO has only the completions there.
        self._find_truncated(prompt_ids, completion_ids, tool_mask)

        routes = self._generation_batch.routes(prompt_ids, completion_ids)
        self._sampling_policy = RoutedPolicy(self.model, routes, metrics)
        if routes is None and self._scoring_options().replay and has_experts(self.model):
            advice = " vLLM records them with --enable-return-routed-experts." if self.args.use_vllm else ""
            log_once(f"Routing is not replayed, because these rollouts did not record their experts.{advice}")
        return prompt_ids, completion_ids, *rest

    def _roll_out(self, prompts: list[Any]) -> tuple[Any, ...]:
        return super()._generate(prompts)

    def _finish_reasons(self) -> list[str]:
        return ["length" if truncated else "stop" for truncated in self._truncated]

    def _log_rollout(self, seconds: float, num_tokens: float) -> None:
        metrics = self._current_metrics
        metrics["rollout/seconds"].append(seconds)
        metrics["rollout/tokens_per_second"].append(num_tokens / seconds)
        backend = self.rollout_backend
        if isinstance(backend, EngineBackend) and backend.stats.decode_steps:
            metrics["rollout/mean_batch_size"].append(backend.stats.mean_batch_size)
            metrics["rollout/prefix_cache_hit_rate"].append(backend.stats.prefix_cache_hit_rate)

    def _find_truncated(
        self, prompt_ids: list[list[int]], completion_ids: list[list[int]], tool_mask: list[list[int]] | None
    ) -> None:
        """Put the finish reasons in the place of TRL's test of each row's last token."""
        sequences = [sequence for turn in self._generation_batch.turns for sequence in turn]
        end_ids = {*self.eos_token_ids, self._tokenizer.pad_token_id}
        self._truncated = truncated_rows(sequences, prompt_ids, completion_ids, end_ids)
        lengths = list(map(len, completion_ids) if tool_mask is None else map(sum, tool_mask))
        rows = self.accelerator.gather(torch.tensor([self._truncated, lengths], device=self.args.device).T.contiguous())
        for name, value in truncation_metrics(rows[:, 0].bool(), rows[:, 1]).items():
            self._current_metrics[name][-1] = value
        # Until the batch is scored. TRL then masks no row that has stopped, and `mask_truncated` does the rest.
        last_tokens = [ids[-1] for ids, truncated in zip(completion_ids, self._truncated, strict=True) if not truncated]
        self.eos_token_ids = [*self.eos_token_ids, *last_tokens]

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> Any:
        """Return each completion's ids, or with images whatever TRL's own method returns."""
        if images and any(images):
            if is_batch_invariant(base_model(self.model)):
                refuse_batch_invariance("prompts with images generate through transformers' cache")
            if expert_group_of(self.model).size > 1 or self.args.use_vllm:
                raise InputError("Prompts with images do not work with expert_parallel_size or use_vllm.")
            if self._length_column or any(map(self.generation_options.get, ("stop_strings", "presence_penalty"))):
                raise InputError(
                    "Prompts with images do not work with `stop_strings`, `presence_penalty` or a column for"
                    " `max_new_tokens`."
                )
            log_once("Prompts with images generate through transformers' cache, which is slower.")
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        prompts = validate_prompts(self.model, prompt_ids)
        rows = self._rows if self._length_column else [{}] * len(prompts)
        limits = [self._max_tokens(prompt, row) for prompt, row in zip(prompts, rows, strict=True)]
        sequences = self._generation_batch.next_turn(prompts, limits)
        self.rollout_backend.complete(sequences)
        return [list(each.output_ids) for each in sequences]  # Copies, since TRL extends them in place.

    def _max_tokens(self, prompt_ids: tuple[int, ...], row: dict[str, Any]) -> int:
        """Return the most tokens of a completion of this row. Its own length can only lower the run's."""
        limit = max_tokens_for(self.model, prompt_ids, self.generation_options)
        length = row_length(row, self._length_column) if self._length_column else None
        return min(limit, length or limit)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self._rows = inputs
        eos_token_ids = self.eos_token_ids
        try:
            batch = super()._generate_and_score_completions(inputs)
        finally:
            self.eos_token_ids = eos_token_ids
        if getattr(self, "mask_truncated_completions", False):
            mask_truncated(batch, self._truncated, self.accelerator.gather)
        if self._sampling_policy and self._sampling_policy.routes:
            batch[ROUTES] = self._sampling_policy.routes  # TRL shuffles and splits a list by row, as it does a tensor.
        self._sampling_policy = None
        self._generation_batch = GenerationBatch(self._generation_batch.coordinates, 0)
        return batch

    # Micro-batches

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
        index = self._step % steps_per_generation(self.args)
        self._buffered_inputs = regroup_by_prompt(
            self._buffered_inputs, micro_step - index, self.args.gradient_accumulation_steps, self.num_iterations
        )
        return self._buffered_inputs[index]

    def _may_regroup(self) -> bool:
        """Return whether the step's gradient is the same whichever rows share a micro-batch."""
        for name in ("compute_loss", "_compute_loss", "training_step"):
            if self._is_overridden(name):
                log_once(f"`{name}` is overridden, so it gets TRL's micro-batches, and prompts may run more than once.")
                return False
        return can_pack(base_model(self.model))

    def _is_overridden(self, name: str) -> bool:
        """Return whether the user's own method stands in for ours."""
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))
        return getattr(getattr(self, name), "__func__", None) is not getattr(ours, name)

    # Evaluation and logs

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self.rollout_backend.same_policy():
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        if self.log_completions and self.accelerator.is_main_process:
            table = {"rewards": {}, "advantages": None, "extra": {}, **self._logs}
            print_completions(table, self.state.global_step, self.args.num_completions_to_print)

    def end(self) -> None:
        backend = self.rollout_backend
        if isinstance(backend, VLLMBackend) and isinstance(backend.vllm, VLLMColocatedEngine):
            self._free_wrapper()
            backend.vllm.close()
        super().end()
