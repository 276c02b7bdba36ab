# LoRA GRPO on GSM8K for 8 GPUs of 80 GB, with accelerate/one-node.yaml. It has run only on a tiny random model.
model_name_or_path: Qwen/Qwen3-235B-A22B-Instruct-2507-FP8
use_peft: true
lora_r: 8
lora_alpha: 16
num_processes: 8
expert_parallel_size: 8

dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
answer_column: answer
system_prompt: "Reason step by step, and end with the final number after ####."
reward_funcs: [final_number_reward]

num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
max_completion_length: 512
max_steps: 200
learning_rate: 2e-5

output_dir: outputs/qwen3-235b-fp8-grpo
logging_steps: 1
save_steps: 50
save_total_limit: 2
report_to: none
