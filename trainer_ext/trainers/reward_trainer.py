"""TRL's reward trainer, on our kernels. The packed forward runs what a pair's two sides begin with once."""

from typing import Any

import trl
from peft import TaskType

from ..configs import RewardConfig
from ..data.preferences import REWARD_COLUMNS
from ..scoring.classifier import add_packed_classifier
from .hf_hooks import bind_arguments, default_output_dir
from .preference import PreferenceTrainer


class RewardTrainer(PreferenceTrainer, trl.RewardTrainer):
    """Takes the arguments of `trl.RewardTrainer`, with the same meaning. An adapter always trains the head too."""

    task = TaskType.SEQ_CLS
    columns = REWARD_COLUMNS
    batch_invariance_obstacle = "a reward model's head is trained"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = bind_arguments(trl.RewardTrainer.__init__, args, kwargs)
        given["args"] = given["args"] or RewardConfig(default_output_dir(given["model"], "Reward"))
        self._check_and_init(trl.RewardTrainer.__init__, given)
        add_packed_classifier(self.model, self._scoring_options)
