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
output_dir: sft
