# LoRA SFT on GSM8K's worked answers, for one 80 GB GPU.
model_name_or_path: Qwen/Qwen3-30B-A3B
use_peft: true
lora_r: 16
lora_alpha: 32

dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
answer_column: answer
prompt_as_chat: true

per_device_train_batch_size: 8
gradient_accumulation_steps: 2
num_train_epochs: 1
learning_rate: 1e-4
warmup_steps: 10

output_dir: outputs/qwen3-30b-sft
logging_steps: 1
save_steps: 50
save_total_limit: 2
report_to: none
