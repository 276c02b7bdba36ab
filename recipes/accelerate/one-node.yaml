# accelerate launch --config_file recipes/accelerate/one-node.yaml -m trainer_ext grpo --config RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: bf16
