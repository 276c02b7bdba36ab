"""Build a recipe's trainer, train, and save. The recipe, rewards and data are checked before the weights load."""

from typing import Any

import trl

from ..errors import InputError
from ..loading.reward_models import check_reward_models
from ..log import logger
from ..recipe.datasets import load_datasets
from ..recipe.recipe import Recipe
from ..recipe.resolved import SaveResolvedRecipe
from ..recipe.rewards import FinalNumberReward, load_function, load_reward
from ..trainers.checkpointing.output_dir import check_writable
from ..trainers.grpo import GRPOTrainer
from ..trainers.sft import SFTTrainer

TRAINERS = {"grpo": GRPOTrainer, "sft": SFTTrainer}


def run_recipe(method: str, recipe: Recipe) -> None:
    """Train by `method`, save the result to the recipe's `output_dir`, and push it if the recipe asks."""
    args = recipe.args
    trainer = _build_trainer(method, recipe)
    # A stop signal must not fall between the last step and the save.
    with trainer.stop_signals.deferred():
        try:
            trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
        except SystemExit as stop:
            if stop.code:
                raise
            raise InputError(
                "Code that the recipe names, such as a tool, called exit(), so the run did not finish."
            ) from stop
        trainer.save_state()
        trainer.save_model(args.output_dir)
    if args.should_save:
        logger.info("Saved to %s.", args.output_dir)
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=recipe.script.dataset_name)
    trainer.end()


def _build_trainer(method: str, recipe: Recipe) -> GRPOTrainer | SFTTrainer:
    args = recipe.args
    script = recipe.script
    model = recipe.model
    if script.num_processes not in (None, args.world_size):
        raise InputError(
            f"The recipe asks for {script.num_processes} processes, and the launch gave {args.world_size}. Start it"
            f" with `accelerate launch --multi_gpu --num_processes {script.num_processes} -m trainer_ext`."
        )
    if args.should_save:
        check_writable(args.output_dir)
    functions = _rewards_and_tools(recipe) if method == "grpo" else {}
    train_dataset, eval_dataset = load_datasets(recipe, method)
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    if script.adapter:
        loading["adapter"] = script.adapter
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    args.resume_from_checkpoint = script.resume_from_checkpoint or None
    trainer = TRAINERS[method](
        model=model.model_name_or_path,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        callbacks=[SaveResolvedRecipe(recipe)],
        peft_config=recipe.peft_config,
        quantization_config=trl.get_quantization_config(model),
        **functions,
    )
    for reward in functions.get("reward_funcs", ()):
        if isinstance(reward, FinalNumberReward):
            reward.bind(trainer)
    return trainer


def _rewards_and_tools(recipe: Recipe) -> dict[str, Any]:
    args = recipe.args
    script = recipe.script
    max_length = (args.generation_kwargs or {}).get("max_new_tokens", args.max_completion_length)
    rewards = [script.reward_model_name_or_path] if script.reward_model_name_or_path else []
    check_reward_models(rewards, args.model_init_kwargs)
    rewards += [load_reward(name, recipe.path, max_length) for name in script.reward_funcs or ()]
    if args.reward_weights and len(args.reward_weights) != len(rewards):
        raise InputError(f"There are {len(args.reward_weights)} `reward_weights` for {len(rewards)} rewards.")
    tools = [load_function(name, "tool", recipe.path) for name in script.tools or ()]
    return {"reward_funcs": rewards, "tools": tools or None}
