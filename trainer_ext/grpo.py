"""TRL's GRPO trainer, with rollouts from our engine and an update on the same experts."""

from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
import trl
from torch import Tensor

from .configs import GRPOConfig
from .inputs.chat_template import ChatTemplate
from .inputs.convert import convert_chat_prompts
from .layers.shards import gathered, layer_by_layer
from .loading.patch import adopt
from .messages import InputError, say_once
from .rollout.colocated import Colocated
from .rollout.engine import KeptPages, roll_out
from .rollout.generation import (
    checked_prompts,
    context_of,
    read_sampling,
    rollout_options,
    row_limit,
    set_options,
    vocabulary_size,
)
from .rollout.sampling import Row, Sampling
from .training.base import bound, default_output_dir
from .training.checks import without_long_prompts
from .training.grpo_checks import check_grpo
from .training.grpo_resume import GRPOResume
from .training.mismatch import log_mismatch, usable_logprobs
from .training.regroup import ROUTES, regroup_by_prompt
from .training.reporting import move_to_named_eval_set, print_completions
from .training.served import Served
from .training.turns import Turns
from .training.vllm_setup import check_for_vllm, colocate, connect
from .update.forward import can_pack, score


class GRPOTrainer(GRPOResume, trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, with the same meaning."""

    # TRL's attributes that are set again here.
    train_dataset: Any
    eval_dataset: Any
    eos_token_ids: list[int]
    _buffered_inputs: Any

    _memory_advice = (
        "per_device_train_batch_size (and raise gradient_accumulation_steps), max_completion_length or the LoRA rank"
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = bound(trl.GRPOTrainer.__init__, args, kwargs)
        config = given["args"] = given["args"] or GRPOConfig(default_output_dir(given["model"], "GRPO"))
        how = check_grpo(config, given)
        given["train_dataset"] = convert_chat_prompts(given["train_dataset"], "The training data set")
        given["eval_dataset"] = convert_chat_prompts(given["eval_dataset"], "The evaluation data set")
        if use_vllm := config.use_vllm:
            check_for_vllm(given, how)
        server = connect(config) if use_vllm and config.vllm_mode == "server" else None
        try:
            config.use_vllm = False  # TRL would set up its own transfer of whole weights.
            self._load_and_init(trl.GRPOTrainer.__init__, given, truncation_side="left", padding_side="left")
        finally:
            config.use_vllm = use_vllm
        self._template = ChatTemplate(self.processing_class, self.chat_template)
        self._served = None
        if use_vllm:
            engine = server or colocate(config, self.model, how)
            self._served = Served(engine, self.model, config.output_dir, self.accelerator)
        if self.ref_model is not None:
            adopt(self.accelerator.unwrap_model(self.ref_model))
        self._options = rollout_options(self.model, set_options(self.generation_config), inherit=not use_vllm)
        # TRL counts a completion as truncated unless it ends in one of these.
        self.eos_token_ids = list(dict.fromkeys([*self.eos_token_ids, *self._how().stop_tokens]))
        self.num_completions_to_print = 0  # `log` prints them, escaped.
        context = context_of(self.model)
        if use_vllm and config.vllm_mode == "colocate":
            context = config.vllm_max_model_length or context
        self.train_dataset = without_long_prompts(self.train_dataset, "training", context, self._prompt_length)
        self.eval_dataset = without_long_prompts(self.eval_dataset, "evaluation", context, self._prompt_length)
        self._micro_step = 0
        self._packs: bool | None = None
        self._turns = Turns((), 0)
        self._evaluated = 0
        # While TRL works on a batch: its rows' routes, and the log-probs to compare with if the policy is unchanged.
        self._routes: list[Tensor] | None = None
        self._sampled: Any = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._micro_step = 0
        return super().train(*args, **kwargs)

    def _prompt_length(self, row: dict[str, Any]) -> int:
        # TRL takes each prompt's tools from the environment that is named here.
        self._batch_environments = [row.get("environment") if self._multi_environment else None]
        return len(self._tokenize_prompts([row["prompt"]])[0][0])

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        kwargs = {"tools": self.tools or None, **self.chat_template_kwargs}
        return super()._tokenize_prompts([self._template.adapt_prompt(prompt, **kwargs) for prompt in prompts])

    def _generate(self, prompts: list[Any]) -> Any:
        mode = "train" if self.model.training else "eval"
        self._evaluated = 0 if self.model.training else self._evaluated + 1
        stream = self.args.seed, self.state.global_step, self._step, self._evaluated
        kept = KeptPages() if self.tools or self.environment_factories else None
        self._turns = Turns(stream, self.accelerator.process_index * len(prompts), kept)
        served = self._served and self._served.policy(lambda: self._tokenize_prompts(prompts[:1])[0][0], self._how())
        with self.step_timer.apart() as span, served or gathered(self.model):
            prompt_ids, completion_ids, tool_mask, completions, logprobs, *rest = super()._generate(prompts)
        self._sampled = usable_logprobs(logprobs, completion_ids)
        result = prompt_ids, completion_ids, tool_mask, completions, self._sampled, *rest
        tokens = sum(map(len, completion_ids) if tool_mask is None else map(sum, tool_mask))
        self._metrics[mode]["rollout/seconds"].append(span.seconds)
        self._metrics[mode]["rollout/tokens_per_second"].append(tokens / span.seconds)
        self._routes, self._turns = self._turns.routes(prompt_ids, completion_ids), Turns(stream, 0)
        if self._routes is None and self._replays and any("expert" in name for name, _ in self.model.named_modules()):
            advice = " vLLM records them with --enable-return-routed-experts." * bool(self._served)
            say_once(f"Routing is not replayed, because these rollouts did not record their experts.{advice}")
        return result

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._served.unchanged() if self._served else nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def end(self) -> None:
        if self._served and isinstance(self._served.server, Colocated):
            self._free_wrapper()
            self._served.server.close()
        super().end()

    @property
    def _replays(self) -> bool:
        return getattr(self.args, "routing_replay", True)

    def _generate_single_turn(self, prompt_ids: Any, images: Any, *args: Any, **kwargs: Any) -> Any:
        if images and any(images):
            if self.parallel.peers.size > 1 or self._served:
                raise InputError("Prompts with images do not work with expert_parallel_size or use_vllm.")
            say_once("Prompts with images generate through transformers' cache, which is slower.")
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        prompts = checked_prompts(self.model, prompt_ids)
        rows = self._turns.start(prompts, [row_limit(self.model, prompt, self._options) for prompt in prompts])
        if self._served:
            self._served.roll_out(rows, self._how())
        elif rows:
            self._roll_out(rows)
        return [list(row.tokens) for row in rows], [list(row.logprobs) for row in rows], None

    def _how(self) -> Sampling:
        return read_sampling(self._options, vocabulary_size(self.model))

    def _roll_out(self, rows: list[Row]) -> bool:
        """False if no process that shares our experts has a row."""
        if not self.parallel.peers.any(rows):
            return False
        cache, kept = getattr(self.args, "kv_cache_dtype", "auto"), self._turns.kept if rows else None
        progress = not self.args.disable_tqdm and self.is_local_process_zero()
        graphs = self._layer_graphs.get("prefill")
        roll_out(self.model, rows, self._how(), cache, record=True, progress=progress, kept=kept, graphs=graphs)
        return True

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._tool_call_loop(*args, **kwargs)
        # Other processes may have more turns to take, and need our experts for them.
        while self._roll_out([]):
            pass
        return result

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        if "old_per_token_logps" in batch:
            log_mismatch(self, batch, batch["old_per_token_logps"])
        if self._routes is not None:
            # TRL shuffles and splits a list by row, as it does a tensor.
            batch[ROUTES] = self._routes
        self._routes = None
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        before = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        if not self.model.training:
            return inputs
        micro_step = self._micro_step
        self._micro_step = 0 if self.accelerator.sync_gradients else micro_step + 1
        if self._buffered_inputs is before or not self._may_regroup():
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
                say_once(f"`{name}` is overridden, so it gets TRL's micro-batches, and prompts may run more than once.")
                return False
        return self._packed()

    def _packed(self) -> bool:
        if self._packs is None:
            with layer_by_layer(self.model):
                self._packs = can_pack(self.model)
        return self._packs

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        # TRL corrects for the rollout's log-probs only when it believes that they come from vLLM.
        self.use_vllm, self._routes = "sampling_per_token_logps" in inputs, inputs.get(ROUTES)
        self._sampled = None if "old_per_token_logps" in inputs else inputs
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.use_vllm, self._routes, self._sampled = False, None, None

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, batch_size: int | None = None,
        compute_entropy: bool = False, compute_aux_loss: bool = False, **others: Any,
    ) -> Any:  # fmt: skip
        if any(value is not None for value in others.values()):
            return super()._get_per_token_logps_and_entropies(
                model,
                input_ids,
                attention_mask,
                logits_to_keep,
                batch_size,
                compute_entropy,
                compute_aux_loss,
                **others,
            )
        adapter_off = (
            getattr(self.model, "_adapters_disabled", False) or getattr(self.model, "active_adapter", 0) == "ref"
        )
        is_policy = not (model is self.ref_model or adapter_off)
        routes = self._routes if is_policy else None
        size, parts = batch_size or len(input_ids), []
        for at in (slice(start, start + size) for start in range(0, len(input_ids), size)):
            with self.accelerator.autocast():
                parts.append(score(
                    model, input_ids[at], attention_mask[at], logits_to_keep, pack=self._packed(),
                    temperature=self.temperature, routes=routes and routes[at], replay=self._replays,
                    balance=compute_aux_loss,
                ))  # fmt: skip
        logprobs = torch.cat([part.logprobs for part in parts])
        # The policy is still the sampled one in the loss, unless TRL has scored the batch beforehand.
        if isinstance(self._sampled, dict):
            log_mismatch(self, self._sampled, logprobs.detach())
        if self._sampled is not None and is_policy:
            metrics = self._metrics["train" if self.model.training else "eval"]
            for name, figure in (("mismatch/routing_flips", "flips"), ("experts/max_load_over_mean", "load")):
                if getattr(parts[0], figure) is not None:
                    metrics[name] += [getattr(part, figure).item() for part in parts]
        entropies = torch.cat([part.entropies for part in parts]) if compute_entropy else None
        balance = torch.stack([part.balance_loss for part in parts]).mean() if compute_aux_loss else None  # type: ignore[misc]
        return logprobs, entropies, balance

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super().evaluate(*args, **kwargs)
        # With several data sets, their mean reward ranks the checkpoints.
        names = [key.removesuffix("_runtime") for key in metrics if key.endswith("_runtime")]
        rewards = [metrics[f"{name}_reward"] for name in names if metrics.get(f"{name}_reward") is not None]
        if rewards:
            metrics["eval_reward"] = fmean(rewards)
        return metrics

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if not self.model.training:
            move_to_named_eval_set(logs, self._metrics["eval"])
        super().log(logs, start_time)
        if self.log_completions and self.accelerator.is_main_process:
            print_completions(self._logs, self.state.global_step, self.args.num_completions_to_print)
