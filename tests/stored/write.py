"""Write the stored files into the working folder. This runs on the code of commit ea5d4a0, and on no later one."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainer_ext import SFTConfig, SFTTrainer, generate, load_model
from trainer_ext.cli import main
from trainer_ext.kernels import tables, tiles

VOCAB_SIZE = 64
COMMON = """
model_name_or_path: base
datasets: [{path: data}]
use_peft: true
lora_r: 2
lora_alpha: 4
learning_rate: 2e-2
adam_epsilon: 1e-3
per_device_train_batch_size: 4
max_steps: 6
save_steps: 3
bf16: false
report_to: none
disable_tqdm: true
"""
# One generation serves four steps, so the checkpoint of step 3 holds a batch that step 4 uses. Step 5 samples again.
GRPO = """
reward_funcs: [stored_reward.even_share]
num_generations: 4
max_completion_length: 6
steps_per_generation: 2
num_iterations: 2
beta: 0.05
"""


def write_base():
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=32,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.15,
        pad_token_id=0,
        eos_token_id=1,
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained("base")
    words = {"<pad>": 0, "<eos>": 1, "<unk>": 2, **{f"w{i}": i for i in range(3, VOCAB_SIZE)}}
    core = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.decoder = decoders.WordPiece(cleanup=False)
    core.add_special_tokens(["<pad>", "<eos>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
    tokenizer.save_pretrained("base")


def write_rows():
    def text(length):
        return "".join(f"w{token} " for token in torch.randint(3, VOCAB_SIZE, (length,)).tolist())

    rows = [{"prompt": text(3 + i % 4), "completion": text(2 + i % 3)} for i in range(16)]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_run(method, recipe):
    Path("recipe.yaml").write_text(f"{recipe}output_dir: {method}\n")
    assert main([method, "--config", "recipe.yaml"]) == 0
    Path("recipe.yaml").unlink()
    prune(method)


def write_one_layer_run():
    """In this version `layers_to_transform` does not reach the experts, so those of both layers get an adapter."""
    settings = {"learning_rate": 2e-2, "adam_epsilon": 1e-3, "per_device_train_batch_size": 4, "max_steps": 6}
    config = SFTConfig("one_layer", save_steps=3, bf16=False, report_to="none", **settings)
    lora = LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "down_proj"], layers_to_transform=[1])
    trainer = SFTTrainer("base", config, train_dataset=Dataset.from_json("data/train.jsonl"), peft_config=lora)
    trainer.train()
    trainer.save_model()
    prune("one_layer")


def prune(folder):
    shutil.rmtree(f"{folder}/checkpoint-6")
    for model_card in Path(folder).rglob("README.md"):
        model_card.unlink()


def write_logprobs():
    prompts = [[5, 9, 33], [60, 4, 17, 8, 21, 40, 12]]
    out = generate(load_model("base", adapter="sft"), prompts, max_new_tokens=8, do_sample=True, seed=7)
    result = {"prompt_ids": prompts, "completion_ids": out.completion_ids, "logprobs": out.logprobs}
    Path("logprobs.json").write_text(json.dumps(result) + "\n")


def write_table():
    """The times are made up. The tiles differ from the heuristic's, so that a test can tell whose it got."""
    small = tiles.Tile(m=32, n=64, k=256, warps=2, stages=5, swap=True)
    large = tiles.Tile(m=128, n=32, k=64, warps=8, stages=2)
    entries = [tables.table_entry(4.0, small, 10, 12), tables.table_entry(256.0, large, 50, 60)]
    device = "NVIDIA A100-SXM4-80GB"
    path = Path("tables", tables.file_name(tiles.Shape(8, 512), device))
    tables.write_table(path, {"device": device}, dict.fromkeys(("up", "down", "up_grad", "down_grad"), entries))


if __name__ == "__main__":
    torch.manual_seed(0)
    write_base()
    write_rows()
    write_run("sft", COMMON)
    write_run("grpo", COMMON + GRPO)
    write_one_layer_run()
    write_logprobs()
    write_table()
