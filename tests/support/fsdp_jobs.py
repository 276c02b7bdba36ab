"""Jobs that must end the same under FSDP2 as in one process. Usage, under a launcher: fsdp_jobs.py JOB ..."""

import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list
from datasets import Dataset
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from support import expert_parallel_jobs, vllm_stand_in
from support.expert_parallel_jobs import ADAM, ADAPTER, PATCHES, RANK, RANKS, grpo, sft
from support.tiny import exchanges, logged, tiny, token_lists
from trainer_ext import generate
from trainer_ext.parallel import fsdp_layers as shards
from trainer_ext.parallel import fsdp_shard as shard

SERVERS = ExitStack()
# An odd rank, so that the processes' parts differ in size. The head and the norm train whole.
MIXED = {"r": 3, "target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}


def with_evaluation(job):
    """It ends by loading its best checkpoint, the first."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "per_device_eval_batch_size": 4}
    return sft(job, "qwen3_moe", ADAPTER(**MIXED), exchanges(8), **ADAM, **best, **steps)


def disjoint(job):
    """Each process uses two experts, and never the other's."""
    model = tiny()
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, a: (a[0], a[1] % 2 + 2 * RANK, a[2]))
    trainer = sft(job, model, max_steps=3)
    trainer.train_dataset = Dataset.from_dict({name: [[5, 6, 7, 8]] * 8 for name in ("input_ids", "labels")})
    return trainer


def on_a_server(job):
    url = broadcast_object_list([None if RANK else SERVERS.enter_context(vllm_stand_in.StandIn(tiny())).url])[0]
    return grpo(job, "qwen3_moe", use_vllm=True, vllm_mode="server", vllm_server_base_url=url)


TRAINERS = expert_parallel_jobs.TRAINERS | {
    "bf16": lambda job: sft(job, "qwen3_moe", model_init_kwargs={"dtype": "bfloat16"}, bf16=True, max_steps=1),
    "fp8_grpo": lambda job: grpo(job, "fp8", gradient_accumulation_steps=2, activation_checkpointing=False),
    "latent": lambda job: grpo(job, tiny("deepseek_v3"), weight_format="fp8"),
    "capped": lambda job: grpo(job, tiny("gemma2", head_dim=16), ADAPTER(target_parameters=None), max_steps=1),
    "router": lambda job: grpo(job, "qwen3_moe", ADAPTER(target_modules="all-linear", target_parameters=None)),
    "mixed": with_evaluation,
    "disjoint": disjoint,
    "server": on_a_server,
    "colocated": lambda job: grpo(job, "qwen3_moe", use_vllm=True),
}


def layer_bytes(model):
    """What this process holds of the decoder layers' matrices, codes and adapters."""
    held = []
    for name, weight in model.named_parameters():
        if ".layers." in name and (weight.ndim > 1 or shards.CODES in name):
            own = weight.to_local() if isinstance(weight, DTensor) else weight
            held += [own.codes, own.scale] if hasattr(own, "codes") else [own]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in held}.values())


def train(job):
    seen, gathers, layers = [], [], []
    find, shard_layer, unshard = shard.decoder_layers, shard._shard_layer, FSDPModule.unshard

    def count_layers_read(layer, mesh):
        hollow = [any(hasattr(w, "codes") and not w.codes.numel() for w in each.parameters()) for each in layers]
        seen.append(sum(isinstance(each, FSDPModule) or not empty for each, empty in zip(layers, hollow, strict=True)))
        shard_layer(layer, mesh)

    with patch.multiple(
        shard, _shard_layer=count_layers_read, decoder_layers=lambda m: layers.extend(find(m)) or layers
    ):
        trainer = TRAINERS[job](job)
    assert trainer.args.world_size == RANKS
    counted = patch.object(FSDPModule, "unshard", lambda layer: gathers.append(1) or unshard(layer))
    with PATCHES.get(job, nullcontext)(), counted:
        trainer.train({"resumed": f"sft_{3 - RANKS}/checkpoint-1", "grpo_resumed": "grpo_2/checkpoint-1"}.get(job))
    trainer.save_model()
    facts = {name: logged(trainer, name) for name in ("grad_norm", "eval_loss", "mismatch/max_logprob_gap")}
    facts["greedy"] = generate(trainer.model, token_lists(5), max_new_tokens=3 + RANK).completion_ids[0][:3]
    facts["sharded"] = [name for name, weight in trainer.model.named_parameters() if isinstance(weight, DTensor)]
    facts |= {"bytes": layer_bytes(trainer.model), "read": seen, "gathers": len(gathers)}
    torch.save(facts, f"{job}_{RANK}_of_{RANKS}.pt")


def refusals():
    with pytest.raises(ValueError, match=r"trainer\.save_model"):
        sft("refused", tiny()).model.save_pretrained("refused")
    assert not Path("refused").exists()
    with pytest.raises(ValueError, match=r"copies .*modules_to_save.* before FSDP has read it"):
        sft("refused", "qwen3_moe", ADAPTER(modules_to_save=["k_proj"]))
    for setting, cause in (("OFFLOAD_PARAMS", "offload_params"), ("ACTIVATION_CHECKPOINTING", "other routing")):
        with patch.dict("os.environ", {f"FSDP_{setting}": "true"}), pytest.raises(ValueError, match=cause):
            sft("refused", "not/read")
    # One process is short of memory, and both say so.
    short = patch.object(shards, "free_memory", lambda _: 2**40 * RANK)
    with short, pytest.raises(ValueError, match=r"gathers all the weights.*expert_parallel_size"):
        grpo("refused", tiny()).train()


def let_accelerate_shard_on_cpus():
    plain = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        plain(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
        if vars(self).get("fsdp_plugin") is not None:
            self.distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = init


def run(*jobs):
    with SERVERS, pytest.MonkeyPatch.context() as changes:
        changes.setattr("trainer_ext.rollout.vllm.policy_check.PROBE_TOKENS", 8)
        changes.setenv("no_proxy", "127.0.0.1")
        for name, module in vllm_stand_in.MODULES.items():
            changes.setitem(sys.modules, name, module)
        for job in jobs:
            refusals() if job == "refusals" else train(job)


if __name__ == "__main__":
    with pytest.raises(ValueError, match="accelerate would run MULTI_CPU in its place"):
        sft("refused", "qwen3_moe")
    let_accelerate_shard_on_cpus()
    run(*sys.argv[1:])
    torch.distributed.destroy_process_group()
