# Multi-turn GRPO: the model may call calculator.py's function, and the tool's output is masked from the loss.
model_name_or_path: Qwen/Qwen3-30B-A3B
use_peft: true

dataset_name: data/arithmetic_train.jsonl
prompt_column: question
answer_column: answer
system_prompt: Use the calculator, and then give the number.
reward_funcs: [final_number_reward]
tools: [calculator.calculate]
max_tool_calling_iterations: 3
chat_template_kwargs: {enable_thinking: false}

num_generations: 8
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
max_completion_length: 256
max_steps: 50
learning_rate: 2e-5

output_dir: outputs/qwen3-30b-tools
logging_steps: 1
save_steps: 50
save_total_limit: 2
report_to: none
