"""TRL's on-policy distillation, with rollouts from our engine and packed forwards of student and teacher."""

from dataclasses import replace
from typing import Any

import torch
import trl
from torch import Tensor, nn

from ..configs import DistillationConfig
from ..models.inspection import base_model
from ..scoring.forward import ScoringOptions, packed_hidden_states
from .episodes.hooks import EpisodeTrainer
from .hf_hooks import bind_arguments, default_output_dir
from .microbatches import ROUTES, Batch
from .online_checks import check_online
from .policy import log_routing
from .teachers import check_head, check_teachers, load_teacher


class DistillationTrainer(EpisodeTrainer, trl.DistillationTrainer):
    """Takes the arguments of `trl.DistillationTrainer`, with the same meaning. A teacher may also be a saved adapter.

    The loss is TRL's own, which goes through the vocabulary in tiles and never holds a batch's logits.
    """

    batch_invariance_obstacle = "distillation's loss computes its own logits"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = bind_arguments(trl.DistillationTrainer.__init__, args, kwargs)
        given["args"] = given["args"] or DistillationConfig(default_output_dir(given["model"], "Distillation"))
        if given["teacher_model"] is None:
            given["teacher_model"] = given["args"].teacher_model_name_or_path
        params = check_online(given)
        teachers = check_teachers(given)
        # The teachers load after the student, whose weights they may share.
        self._init_online(trl.DistillationTrainer.__init__, {**given, "teacher_model": None}, params)
        check_head(self.model, "student")
        self.teacher_models = {key: load_teacher(teacher, self.model, self.args) for key, teacher in teachers.items()}
        self._multi_teacher = None not in teachers
        self._routes: list[Tensor] | None = None  # Of the micro-batch whose loss is being computed.

    def _compute_loss(self, unwrapped_student: nn.Module, inputs: Batch, num_items_in_batch: Any) -> tuple[Any, ...]:
        self._routes = inputs.get(ROUTES)
        return super()._compute_loss(unwrapped_student, inputs, num_items_in_batch)

    def _get_last_hidden_state(
        self, unwrapped_model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **images: Any
    ) -> Tensor:
        """Return [rows, logits_to_keep, hidden]: the states that predict the completions, and zeros for padding."""
        model = base_model(unwrapped_model)
        options = ScoringOptions()  # A teacher chooses its own experts.
        if model is base_model(self.model):
            options = replace(self._scoring_options(), routes=self._routes, with_routing_metrics=True)
        is_completion = attention_mask[:, -logits_to_keep:].bool()
        needed = torch.zeros_like(attention_mask, dtype=torch.bool)
        needed[:, -logits_to_keep - 1 : -1] = is_completion
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **images}
        with self.accelerator.autocast():
            hidden, _, routing = packed_hidden_states(model, inputs, needed, options)
        if routing:
            log_routing(self._current_metrics, routing.flips, routing.max_load_over_mean)
        padded = hidden.new_zeros(*is_completion.shape, hidden.shape[1])
        return padded.index_put((is_completion.to(hidden.device),), hidden)
