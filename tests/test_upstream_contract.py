"""Each private name of another library that we use, checked against the installed version.

An override that upstream renames just stops being called, so after an upgrade a failure here says what to port. A new
use of a private name has to be listed here first.
"""

import ast
import inspect
import pkgutil
import re
import textwrap
from functools import cache
from importlib import import_module

import pytest
from support.source import modules

# Functions and methods that we call or override.
SIGNATURES = {
    "trl.DPOTrainer._precompute_ref_logps": "(self, dataset, name, batch_size)",
    "trl.DPOTrainer._prepare_dataset": "(self, dataset, processing_class, args, dataset_name)",
    "trl.KTOTrainer._precompute_ref_logps": "(self, dataset, name, batch_size)",
    "trl.KTOTrainer._prepare_dataset": "(self, dataset, processing_class, args, dataset_name)",
    "trl.RewardTrainer._prepare_dataset": "(self, dataset, processing_class, args, dataset_name)",
    "trl.GRPOTrainer._calculate_rewards": "(self, inputs, prompts, completions, completion_ids_list)",
    "trl.GRPOTrainer._compute_loss": "(self, model, inputs)",
    "trl.GRPOTrainer._generate": "(self, prompts)",
    "trl.GRPOTrainer._generate_and_score_completions": "(self, inputs)",
    "trl.GRPOTrainer._generate_single_turn": (
        "(self, prompt_ids, images, multimodal_fields, num_generations, has_tool_images=False)"
    ),
    "trl.GRPOTrainer._get_per_token_logps_and_entropies": (
        "(self, model, input_ids, attention_mask, logits_to_keep, batch_size=None, compute_entropy=False,"
        " compute_aux_loss=False, pixel_values=None, image_grid_thw=None, num_images=None,"
        " pixel_attention_mask=None, spatial_shapes=None, num_tiles=None, image_sizes=None, token_type_ids=None,"
        " mm_token_type_ids=None, image_position_ids=None, sampling_mask=None)"
    ),
    "trl.GRPOTrainer._prepare_inputs": "(self, generation_batch)",
    "trl.GRPOTrainer._tokenize_prompts": "(self, prompts)",
    "trl.GRPOTrainer._get_train_sampler": "(self, dataset=None)",
    "trl.RLOOTrainer._calculate_rewards": "(self, inputs, prompts, completions, completion_ids_list)",
    "trl.RLOOTrainer._compute_loss": "(self, model, inputs)",
    "trl.RLOOTrainer._generate": "(self, prompts)",
    "trl.RLOOTrainer._generate_and_score_completions": "(self, inputs)",
    "trl.RLOOTrainer._generate_single_turn": "(self, prompt_ids, images, multimodal_fields, num_generations)",
    "trl.RLOOTrainer._get_per_token_logps_and_entropies": (
        "(self, model, input_ids, attention_mask, logits_to_keep, batch_size=None, compute_entropy=False,"
        " compute_aux_loss=False, pixel_values=None, image_grid_thw=None, num_images=None,"
        " pixel_attention_mask=None, spatial_shapes=None, num_tiles=None, image_sizes=None, token_type_ids=None,"
        " mm_token_type_ids=None, image_position_ids=None)"
    ),
    "trl.RLOOTrainer._prepare_inputs": "(self, generation_batch)",
    "trl.RLOOTrainer._tokenize_prompts": "(self, prompts)",
    "trl.DistillationTrainer._compute_loss": "(self, unwrapped_student, inputs, num_items_in_batch)",
    "trl.DistillationTrainer._generate": "(self, prompts)",
    "trl.DistillationTrainer._generate_and_score_completions": "(self, inputs)",
    "trl.DistillationTrainer._generate_single_turn": (
        "(self, prompt_ids, images, multimodal_fields, has_tool_images=False)"
    ),
    "trl.DistillationTrainer._get_last_hidden_state": (
        "(self, unwrapped_model, input_ids, attention_mask, logits_to_keep, pixel_values=None, image_grid_thw=None,"
        " pixel_attention_mask=None, spatial_shapes=None, image_sizes=None, token_type_ids=None,"
        " mm_token_type_ids=None, image_position_ids=None)"
    ),
    "trl.DistillationTrainer._tokenize_prompts": "(self, prompts)",
    "trl.SFTTrainer._prepare_dataset": (
        "(self, dataset, processing_class, args, packing, formatting_func, dataset_name)"
    ),
    "transformers.Trainer._clip_grad_norm": "(self, model)",
    "transformers.Trainer._finish_current_push": "(self)",
    "transformers.Trainer._get_grad_norm": "(self, model, grad_norm=None)",
    "transformers.Trainer._init_training_state": (
        "(self, max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial)"
    ),
    "transformers.Trainer._load_best_model": "(self)",
    "transformers.Trainer._load_from_checkpoint": "(self, resume_from_checkpoint, model=None)",
    "transformers.Trainer._load_optimizer_and_scheduler": "(self, checkpoint)",
    "transformers.Trainer._load_rng_state": "(self, checkpoint)",
    "transformers.Trainer._maybe_log_save_evaluate": (
        "(self, tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate=None)"
    ),
    "transformers.Trainer._push_from_checkpoint": "(self, checkpoint_folder)",
    "transformers.Trainer._run_epoch": (
        "(self, model, epoch, train_dataloader, steps_in_epoch, num_update_steps_per_epoch, trial,"
        " ignore_keys_for_eval, start_time, resume_from_checkpoint, epochs_trained, steps_trained_in_current_epoch)"
    ),
    "transformers.Trainer._save": "(self, output_dir=None, state_dict=None)",
    "transformers.Trainer._save_checkpoint": "(self, model, trial)",
    "transformers.Trainer._save_optimizer_and_scheduler": "(self, output_dir)",
    "transformers.Trainer._save_rng_state": "(self, output_dir)",
    "transformers.GenerationConfig._get_default_generation_params": "()",
    "transformers.PreTrainedModel._from_config": "(config, **kwargs)",
    "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate": "(self, gate_up)",
    "transformers.models.ergo.modeling_ergo.ErgoExperts._apply_post_expert_norm": "(self, proj_out, expert_ids)",
    "transformers.quantizers.HfQuantizer._process_model_after_weight_loading": "(self, model, **kwargs)",
    "transformers.quantizers.HfQuantizer._process_model_before_weight_loading": "(self, model, **kwargs)",
    "peft.LoraConfig._get_peft_version": "()",
    "peft.LoraConfig._register_custom_module": "(self, mapping)",
    "peft.tuners.tuners_utils._check_lora_target_modules_mamba": "(peft_config, model, target_name)",
}
# State that we read or write, by the class or module that defines it.
ATTRIBUTES = [
    "trl.DPOTrainer._compute_loss",
    "trl.DPOTrainer._is_vision_dataset",
    "trl.DPOTrainer._metrics",
    "trl.KTOTrainer._compute_loss",
    "trl.KTOTrainer._is_vision_dataset",
    "trl.KTOTrainer._metrics",
    "trl.RewardTrainer._metrics",
    "trl.GRPOTrainer._batch_environments",
    "trl.GRPOTrainer._buffered_inputs",
    "trl.GRPOTrainer._entropy_bonus_enabled",
    "trl.GRPOTrainer._entropy_window_stats",
    "trl.GRPOTrainer._env_tools",
    "trl.GRPOTrainer._last_world_entropy",
    "trl.GRPOTrainer._logs",
    "trl.GRPOTrainer._metrics",
    "trl.GRPOTrainer._multi_environment",
    "trl.GRPOTrainer._step",
    "trl.GRPOTrainer._tokenizer",
    "trl.RLOOTrainer._buffered_inputs",
    "trl.RLOOTrainer._step",
    "trl.RLOOTrainer._tokenizer",
    "trl.DistillationTrainer._buffered_inputs",
    "trl.DistillationTrainer._env_reward_types",
    "trl.DistillationTrainer._multi_teacher",
    "trl.DistillationTrainer._step",
    "trl.DistillationTrainer._tokenizer",
    "trl.SFTTrainer._metrics",
    "transformers.Trainer._tr_loss",
    "transformers.TrainingArguments._n_gpu",
    "transformers.PreTrainedConfig._attn_implementation",
    "transformers.PreTrainedConfig._attn_implementation_internal",
    "transformers.PreTrainedConfig._experts_implementation",
    "transformers.PreTrainedConfig._experts_implementation_internal",
    "transformers.PreTrainedConfig._name_or_path",
    "transformers.PreTrainedModel._hf_peft_config_loaded",
    "transformers.PreTrainedModel._keep_in_fp32_modules",
    "transformers.PreTrainedModel._keep_in_fp32_modules_strict",
    "transformers.PreTrainedModel._keys_to_ignore_on_load_missing",
    "transformers.PreTrainedModel._keys_to_ignore_on_load_unexpected",
    "transformers.PreTrainedModel._no_split_modules",
    "transformers.PreTrainedModel._supports_attention_backend",
    "transformers.utils.output_capturing._active_collector",
    "peft.PeftModel._adapters_disabled",
    "peft.tuners.tuners_utils.BaseTunerLayer._active_adapter",
    "peft.tuners.tuners_utils.BaseTunerLayer._disable_adapters",
]
# Keyword arguments, and attributes that one object puts on another, by the code that reads or sets them.
MENTIONS = [
    "transformers.Trainer.save_model._internal_call",
    "transformers.modeling_layers.GradientCheckpointingLayer._gradient_checkpointing_func",
    "transformers.utils.hub.cached_files._raise_exceptions_for_connection_errors",
    "transformers.utils.hub.cached_files._raise_exceptions_for_missing_entries",
    "peft.config.PeftConfigMixin.from_pretrained._peft_version_missing",
    "accelerate.hooks.add_hook_to_module._hf_hook",
    "torch.nn.parallel.DistributedDataParallel._ddp_params_and_buffers_to_ignore",
]
# We support a range of torch versions, whose signatures differ, so these only have to exist.
TORCH = [
    "torch._C",
    "torch._foreach_mul",
    "torch._foreach_mul_",
    "torch._C._accelerator_setAllocatorSettings",
    "torch._C._disabled_torch_function_impl",
    "torch.Tensor._make_wrapper_subclass",
    "torch.Tensor._version",
    "torch.cpu._is_avx512_bf16_supported",
    "torch.nn.Module._apply",
    "torch.nn.Module._backward_hooks",
    "torch.nn.Module._backward_pre_hooks",
    "torch.nn.Module._buffers",
    "torch.nn.Module._forward_hooks",
    "torch.nn.Module._forward_pre_hooks",
    "torch.nn.Module._load_from_state_dict",
    "torch.nn.Module._modules",
    "torch.nn.Module._parameters",
    "torch.nn.Module._save_to_state_dict",
    "torch:ops.aten._flash_attention_forward",
    "torch:ops.aten._to_copy",
    "torch.optim.lr_scheduler.LRScheduler._last_lr",
]
LM_EVAL = ["lm_eval.api.task.Task._filters", "lm_eval.models.huggingface.HFLM._loglikelihood_tokens"]

# Used only on the releases that lack the public name.
OLD_TRITON = ["triton.experimental.gluon.language.shared_memory_descriptor._reinterpret"]
LISTED = {path.rpartition(".")[2] for path in (*SIGNATURES, *ATTRIBUTES, *MENTIONS, *TORCH, *LM_EVAL, *OLD_TRITON)}
# A named tuple's methods are public despite the underscore. The last is our own attribute, on a model.
NOT_FOREIGN = {"_asdict", "_fields", "_replace", "_unread_weights"}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def plain_signature(function):
    """Return the parameters with their defaults. Annotations change too often to mean anything."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def is_own_instance(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def defined_names(tree):
    """Return what the classes in `tree` define: methods, class attributes, and what they assign to `self`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own_instance(node.value):
            names.add(node.attr)
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                names.add(member.name)
            elif isinstance(member, ast.AnnAssign):
                names.add(ast.unparse(member.target))
            elif isinstance(member, ast.Assign):
                names.update(map(ast.unparse, member.targets))
    return names


@cache
def class_tree(cls):
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError):  # It is written in C, or made at run time.
        return ast.parse("")


def members(cls):
    return {*vars(cls), *defined_names(class_tree(cls))}


def has_member(path):
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    return hasattr(owner, name) or (inspect.isclass(owner) and any(name in members(cls) for cls in owner.__mro__))


def names_read_from_other_objects(tree):
    """Yield each node that names a member of another object than `self`, with that name."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name) if not is_own_instance(owner):
                yield node, name
            case ast.Call(
                func=ast.Name("getattr" | "hasattr" | "setattr" | "delattr"), args=[_, ast.Constant(name), *_]
            ):
                yield node, name
            case ast.Call(func=ast.Attribute(attr="get" | "pop" | "setdefault"), args=[ast.Constant(name), *_]):
                yield node, name
            case ast.Assign(targets=[ast.Name()], value=ast.Constant(name)):
                yield node, name
            case ast.Subscript(slice=ast.Constant(name)) | ast.keyword(arg=name):
                yield node, name
            case ast.Compare(left=ast.Constant(name), comparators=[ast.Call(func=ast.Name("vars"))]):
                yield node, name


def names_of_own_instance(cls):
    """Return the names that a class defines, reads from `self`, or gives as strings."""
    nodes = list(ast.walk(class_tree(cls)))
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_own_instance(node.value)}
    return defined_names(class_tree(cls)) | read | {node.value for node in nodes if isinstance(node, ast.Constant)}


def is_ours(cls):
    return cls.__module__.startswith("trainer_ext.")


def subclasses():
    for module in modules().values():
        names = [node.name for node in module.tree.body if isinstance(node, ast.ClassDef) and node.bases]
        yield from (getattr(import_module(module.name), name) for name in names)


@cache
def foreign_private_names():
    """Return each private name that we use and that is another library's, with one place where we do."""
    found = {}
    all_own_names = set().union(*(defined_names(module.tree) for module in modules().values()))
    for module in modules().values():
        own_names = defined_names(module.tree)
        for node, name in names_read_from_other_objects(module.tree):
            if name not in own_names:
                found[name] = module.place(node)
        for node, imported in module.imports():
            if not imported.startswith("trainer_ext."):
                found |= dict.fromkeys(imported.split("."), module.place(node))
        for node in ast.walk(module.tree):
            if isinstance(node, ast.Attribute) and node.attr not in all_own_names:
                found[node.attr] = module.place(node)
    # What a subclass defines looks like its own. If a library's base has that name, it is an override or a clash.
    for cls in subclasses():
        inherited = set().union(*(members(base) for base in cls.__mro__ if not is_ours(base)))
        for base in filter(is_ours, cls.__mro__):
            found |= dict.fromkeys(names_of_own_instance(base) & inherited, f"{base.__module__}.{base.__name__}")
    return {name: place for name, place in found.items() if is_private(name) and name not in NOT_FOREIGN}


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_private_function_has_the_signature_that_we_call_or_override(path):
    assert plain_signature(pkgutil.resolve_name(path)) == SIGNATURES[path]


@pytest.mark.parametrize("path", [*ATTRIBUTES, *TORCH, *LM_EVAL])
def test_a_private_member_exists(path):
    pytest.importorskip(re.split("[.:]", path)[0])
    assert has_member(path)


@pytest.mark.parametrize("path", OLD_TRITON)
def test_triton_has_the_public_name_or_the_private_one(path):
    pytest.importorskip("triton")
    assert has_member(path.replace("._", ".")) or has_member(path)


@pytest.mark.parametrize("path", MENTIONS)
def test_a_private_name_is_still_used_by_the_code_that_owns_it(path):
    owner_path, _, name = path.rpartition(".")
    assert re.search(rf"\b{name}\b", inspect.getsource(pkgutil.resolve_name(owner_path)))


def test_every_private_name_that_we_use_is_listed():
    pytest.importorskip("lm_eval")
    unlisted = [f"{place} uses {name}" for name, place in foreign_private_names().items() if name not in LISTED]
    assert not unlisted, "\n".join(sorted(unlisted))


def test_every_listed_name_is_in_use():
    pytest.importorskip("lm_eval")
    assert LISTED - set(foreign_private_names()) == set()
