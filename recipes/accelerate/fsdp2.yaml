# accelerate launch --config_file recipes/accelerate/fsdp2.yaml -m trainer_ext sft --config RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
