"""`batch_invariant` as far as it needs no GPU: what it refuses, the kernels that it selects, seeds and log-probs."""

import inspect
from functools import partial

import pytest
import torch
from op_mismatch import compare_ops
from peft import LoraConfig
from support.invariance import WIDTHS
from support.kernel_cases import H100_INFO
from support.online import distillation, other_model
from support.runs import grpo, one_layer, sft
from support.tiny import DEVICE, forward_logprobs, logged, lora, tiny, token_lists

from trainer_ext import generate, load_model
from trainer_ext.errors import InputError
from trainer_ext.kernels.gemm.config import DENSE, DOWN, UP, W8A8_ROLES, LayerShape
from trainer_ext.kernels.gemm.selector import GemmSelector
from trainer_ext.kernels.operands import Activation
from trainer_ext.kernels.warmup import TOKEN_COUNTS
from trainer_ext.models import batch_invariance
from trainer_ext.models.inspection import base_model, is_batch_invariant
from trainer_ext.models.specs import SPECS
from trainer_ext.platforms import capabilities, norm_ops, ops
from trainer_ext.platforms.capabilities import Capability
from trainer_ext.rollout.sampler import _truncate
from trainer_ext.rollout.sequence import SamplingParams
from trainer_ext.scoring.forward import ScoringOptions, score_tokens
from trainer_ext.tuning.layer import Layer

on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="it stands in for a GPU")


@pytest.fixture
def as_on_hopper(monkeypatch):
    """Let the CPU pass for a GPU that has the mode. The reference ops run, so no bit is promised."""
    if DEVICE.type != "cpu":
        pytest.skip("it stands in for a GPU")
    monkeypatch.setattr(batch_invariance, "capability", lambda _: Capability("", hopper=True))
    monkeypatch.setattr(batch_invariance, "choose_backend", lambda *_: capabilities.BackendChoice("triton", ""))
    monkeypatch.setattr(ops, "logits", lambda x, weight, bias, dtype: (x.float() @ weight.float().T).to(dtype))


def bf16(family="qwen3_moe", **changes):
    return one_layer(family, dtype=torch.bfloat16, **changes)


def refused(reason):
    return pytest.raises(InputError, match=f"`batch_invariant` is not supported here, because .*{reason}")


def test_every_family_that_claims_the_mode_has_a_gpu_test():
    assert {name for name, spec in SPECS.items() if spec.batch_invariant} == set(WIDTHS)


STATE_SIZES = ("linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim", "ssm_state_size", "mamba_d_state")


@pytest.mark.parametrize("family", WIDTHS)
@pytest.mark.parametrize("has_adapter", [True, False])
def test_each_of_them_has_it_with_the_default_adapter_or_none(family, has_adapter):
    states = {name: 16 for name in WIDTHS[family] if name in STATE_SIZES}
    model = load_model(tiny(family, torch.bfloat16, **states), LoraConfig() if has_adapter else None)
    assert batch_invariance.model_obstacle(base_model(model)) is None


@on_cpu
def test_a_cpu_is_refused_before_any_weight_loads(tmp_path):
    with refused("Hopper GPU"):
        load_model("no/such-model", batch_invariant=True)
    with refused("Hopper GPU"):
        sft(tmp_path, batch_invariant=True)
    with pytest.raises(InputError, match="true, false or unset, not 'no'"):
        load_model("no/such-model", batch_invariant="no")


@pytest.mark.parametrize(
    ("model", "adapter", "reason"),
    [
        (one_layer, None, "torch.float32"),
        (lambda: tiny("qwen4_moe_text", torch.bfloat16), None, "family of Qwen4"),
        (lambda: bf16("mistral"), None, "family of Mistral"),
        (lambda: bf16(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), None, "RoPE"),
        (bf16, LoraConfig(target_modules=["q_proj"], use_dora=True), "q_proj is adapted by something other"),
        (lambda: bf16(head_dim=640), None, "self_attn has heads of over 512"),
        (bf16, LoraConfig(target_modules=["lm_head"]), "LM head is adapted"),
        (bf16, lora(target_parameters=["mlp.gate.weight"]), "gate is adapted by something other"),
    ],
)
def test_a_model_that_cannot_keep_its_bits_is_refused(as_on_hopper, model, adapter, reason):
    with refused(reason):
        load_model(model(), adapter, batch_invariant=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype=fp8"),
        ({"max_staleness": 1}, "max_staleness"),
        ({"use_vllm": True}, "use_vllm"),
        ({"adapter": None}, "no adapter"),
        ({"neftune_noise_alpha": 5.0}, "NEFTune"),
        ({"adapter": lambda: lora(lora_dropout=0.1)}, "dropout"),
        ({"adapter": lambda: lora(modules_to_save=["input_layernorm"])}, "input_layernorm.* is trained"),
    ],
)
def test_a_run_that_cannot_keep_its_bits_is_refused(as_on_hopper, tmp_path, options, reason):
    with refused(reason):
        grpo(tmp_path, model=bf16(), batch_invariant=True, **options)


def test_distillation_is_refused(tmp_path):
    with refused("distillation"):
        distillation(tmp_path, other_model(), batch_invariant=True)


def test_later_calls_that_leave_the_mode_are_refused(as_on_hopper):
    model = load_model(bf16(), lora(), batch_invariant=True)
    with refused("kv_cache_dtype=fp8"):
        generate(model, [[5]], max_new_tokens=1, kv_cache_dtype="fp8")
    ids = torch.tensor(token_lists(4))
    with refused("positions do not start at 0"):
        score_tokens(
            base_model(model), {"input_ids": ids, "position_ids": ids[:, :1] + torch.arange(4)}, ids, ScoringOptions()
        )
    model.add_adapter("dora", LoraConfig(r=2, target_modules=["q_proj"], use_dora=True))
    with refused("q_proj is adapted"):
        generate(model, [[5]], max_new_tokens=1)


@pytest.mark.parametrize(
    ("loaded", "setting", "expected"),
    [(None, None, False), (True, None, True), (True, False, False), (None, True, True)],
)
def test_an_unset_trainer_keeps_the_models_mode(as_on_hopper, tmp_path, loaded, setting, expected):
    model = load_model(bf16(), lora(), batch_invariant=loaded)
    trainer = grpo(tmp_path, model=model, adapter=None, batch_invariant=setting)
    assert is_batch_invariant(base_model(trainer.model)) == expected


def test_a_step_runs_every_gemm_in_the_mode(as_on_hopper, tmp_path, monkeypatch):
    trainer = grpo(tmp_path, model=bf16(), batch_invariant=True, max_steps=1, activation_checkpointing=True, beta=0.1)
    flags = []
    for name in ("linear", "fused_moe"):
        op = getattr(ops, name)

        def recorded(*args, op=op):
            flags.append(inspect.signature(op).bind(*args).arguments["batch_invariant"])
            return op(*args)

        monkeypatch.setattr(ops, name, recorded)
    trainer.train()
    assert set(flags) == {True}
    assert logged(trainer, "mismatch/max_logprob_gap")[0] < 0.1


def test_a_prompts_seed_does_not_depend_on_its_place(as_on_hopper):
    model = load_model(bf16(), lora(), batch_invariant=True)
    prompt, other = token_lists(4, 6)
    options = {"max_new_tokens": 5, "do_sample": True, "temperature": 50.0, "top_k": 0, "seed": 1}
    alone = generate(model, [prompt], num_return_sequences=2, **options).completion_ids
    among = generate(model, [other, prompt, other, prompt], **options).completion_ids
    assert among[1::2] == alone
    assert len(set(map(tuple, among))) == 4


@pytest.mark.parametrize(("family", "temperature"), [("qwen3_moe", 1.0), ("gemma4_text", 0.6)])
def test_log_probs_are_those_of_the_full_distribution(as_on_hopper, family, temperature):
    model = load_model(tiny(family), lora())
    [prompt] = token_lists(5)
    options = {"max_new_tokens": 4, "do_sample": True, "top_k": 1, "suppress_tokens": list(range(50))}
    expected = generate(model, [prompt], temperature=temperature, **options).completion_ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_invariance, "model_obstacle", lambda _: None)  # fp32, for a close comparison.
        out = generate(load_model(model, batch_invariant=True), [prompt], temperature=temperature, **options)
    assert out.completion_ids == expected
    assert out.logprobs[0] == pytest.approx(
        forward_logprobs(model, prompt, expected[0], temperature).tolist(), abs=1e-4
    )


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    scores = 3 * torch.randn(50, 5000, device=DEVICE)
    scores[:, ::7] = -torch.inf
    mass = scores.double().softmax(1).sort(descending=True).values.cumsum(1)
    for top_p in (1e-9, 0.5, 0.95):
        kept = _truncate(scores, SamplingParams(top_p=top_p)).isfinite().sum(1)
        assert torch.equal(kept, (mass < top_p).sum(1) + 1)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "mxfp4"])
def test_one_kernel_serves_every_number_of_rows(format, bias, tmp_path):
    experts = Layer(LayerShape(128, 768, 0, format), 2048, 8, Activation(), bias=bias)
    dense = Layer(LayerShape(0, 2048, 4096, format), bias=bias)
    for layer, role in ((experts, UP), (experts, DOWN), (dense, DENSE)):
        selector = GemmSelector.load(layer.shape, H100_INFO, 2, tmp_path, batch_invariant=True)
        for each in (role, W8A8_ROLES[role.name]) if format == "fp8" else (role,):
            kernels = {selector.choose(layer.problem(each, tokens, 16)).config.kernel for tokens in TOKEN_COUNTS}
            assert kernels in ({"hopper"}, {"grouped"})


def test_the_comparison_of_ops_sees_the_ops_that_only_decode_has(monkeypatch):
    pytest.importorskip("triton")
    model = load_model(tiny(num_hidden_layers=1), LoraConfig())  # Torch runs a projection that has no adapter.
    monkeypatch.setattr(ops, "uses_triton", lambda _: True)
    counts = compare_ops(model, token_lists(2), group=1, length=2)
    assert counts["experts"]["equal"] + counts["experts"]["different"] > 0
    assert not any(rows["unmatched"] for rows in counts.values())


def test_the_comparison_of_ops_names_each_that_differs(monkeypatch, request):
    """Two ops are made to depend on the batch, and those after them must still be compared on equal inputs."""
    # On several threads, a CPU's matmul depends on the batch too.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    model = load_model(one_layer(), lora())
    for owner, name in ((ops, "fused_moe"), (norm_ops, "rms_norm")):
        op = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, op=op: op(*args) * (1.01 if torch.is_grad_enabled() else 1))
    counts = compare_ops(model, token_lists(3, 6), group=2, length=3)
    assert counts["experts"]["equal"] == counts["norm"]["equal"] == 0 < counts["experts"]["different"]
    assert counts["QK norm and RoPE"]["equal"] > 0
    assert not any(rows["unmatched"] for rows in counts.values())
