"""`trainer-ext grpo` and `trainer-ext sft`. Whatever can be refused is, before the model's weights load."""

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..inputs.settings import Given, Word, beside, find_file, read_flags, read_settings
from ..messages import InputError, logger

# Variables that name a program or a library to run.
RUNS_CODE = re.compile(
    r"^(LD_|DYLD_|PYTHON|BASH_|GIT_|TRITON_|TORCHINDUCTOR_|CUDA_INJECTION|XDG_)|^(CC|CXX|ENV|SHELL|HOME|PATH)$"
    r"|PLUGIN|EXECUTABLE|REMOTE_CODE|LOCAL_KERNELS|MODULES_CACHE|_HOME$(?<!HF_HOME)|(?<!WANDB_)PATH$"
)


def run(options: Namespace) -> None:
    path = find_file(options.config) if options.config else None
    given = {**(read_settings(path) if path else {}), **read_flags(options.flags)}
    # Libraries read their variables as they are imported.
    _set_environment(given.get("env"))
    import trl

    from .. import GRPOTrainer, SFTTrainer
    from ..inputs.recipe import Recipe

    recipe = Recipe.of(options.command, path, given)
    args, script, model = recipe.args, recipe.script, recipe.model
    if script.num_processes not in (None, args.world_size):
        raise InputError(
            f"The recipe asks for {script.num_processes} processes, and the launch gave {args.world_size}. Start it"
            f" with `accelerate launch --multi_gpu --num_processes {script.num_processes} -m trainer_ext`."
        )
    extra = _rewards_and_tools(recipe) if options.command == "grpo" else {}
    extra |= _datasets(recipe, options.command)
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    args.resume_from_checkpoint = script.resume_from_checkpoint or None
    if args.should_save:
        try:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"`output_dir` cannot be made: {error}") from error
    trainer = (GRPOTrainer if options.command == "grpo" else SFTTrainer)(
        model=model.model_name_or_path, args=args, peft_config=trl.get_peft_config(model),
        quantization_config=trl.get_quantization_config(model), **extra,
    )  # fmt: skip
    if args.should_save:
        recipe.save(Path(args.output_dir))
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model(args.output_dir)
    trainer.save_state()
    if args.should_save:
        logger.info("Saved to %s.", args.output_dir)
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=script.dataset_name)
    trainer.end()


def _set_environment(given: Given | None) -> None:
    if given is None:
        return
    if not isinstance(given.value, dict) or not all(isinstance(value, Word) for value in given.value.values()):
        raise InputError(f"{given.place}: `env` must map names to plain values.")
    for name, value in given.value.items():
        if not name.isidentifier() or "\0" in value.text:
            raise InputError(f"{given.place}: {name!r} in `env` is not a valid variable.")
        if RUNS_CODE.search(name):
            raise InputError(f"{given.place}: {name} can make a program run, so a recipe cannot set it. Export it.")
    os.environ.update({name: value.text for name, value in given.value.items()})


def _rewards_and_tools(recipe: Any) -> dict[str, Any]:
    from ..inputs.rewards import load_function, load_reward

    script = recipe.script
    rewards = [script.reward_model_name_or_path] if script.reward_model_name_or_path else []
    rewards += [load_reward(name, recipe.path) for name in script.reward_funcs or ()]
    if (weights := recipe.args.reward_weights) and len(weights) != len(rewards):
        raise InputError(f"There are {len(weights)} `reward_weights` for {len(rewards)} rewards.")
    return {
        "reward_funcs": rewards,
        "tools": [load_function(name, "tool", recipe.path) for name in script.tools or ()] or None,
    }


def _datasets(recipe: Any, method: str) -> dict[str, Any]:
    from ..inputs.data import load_datasets

    train, evaluation = load_datasets(recipe, method)
    for key in ("dataset_name", "eval_dataset_name"):
        if (name := recipe.values.get(key)) and (path := beside(name, recipe.path)):
            recipe.values[key] = str(path.absolute())
    return {"train_dataset": train, "eval_dataset": evaluation}
