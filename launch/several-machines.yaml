# On each machine, with RUN on a file system that they share:
# accelerate launch --config_file launch/several-machines.yaml --machine_rank 0|1|... --main_process_ip FIRST \
#   --num_machines MACHINES --num_processes ALL_GPUS -m foresay.scripts.train PRESET --out RUN
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # model.dtype decides the precision.
