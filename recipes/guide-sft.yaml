model_name_or_path: ibm-granite/granite-3.1-1b-a400m-instruct
use_peft: true
lora_r: 8
lora_alpha: 16

dataset_name: data/arithmetic_train.jsonl
prompt_column: question
answer_column: answer
system_prompt: Be brief.

per_device_train_batch_size: 8
max_steps: 12
learning_rate: 3e-4
activation_checkpointing: false
output_dir: outputs/sft
