model_name_or_path: base
datasets:
- path: data
  name: null
  data_dir: null
  data_files: null
  split: train
  columns: null
  fraction: null
use_peft: true
lora_r: 2
lora_alpha: 4
learning_rate: 0.02
adam_epsilon: 0.001
per_device_train_batch_size: 4
max_steps: 6
save_steps: 3
bf16: false
report_to: none
disable_tqdm: true
reward_funcs:
- stored_reward.even_share
num_generations: 4
max_completion_length: 6
steps_per_generation: 2
num_iterations: 2
beta: 0.05
output_dir: grpo
