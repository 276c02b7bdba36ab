# On each node, add --machine_rank (0 to 3) and --main_process_ip (the address of node 0) to `accelerate launch`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 4
num_processes: 32
main_process_port: 29500
same_network: true
mixed_precision: bf16
