# accelerate launch --config_file launch/one-machine.yaml --num_processes GPUS -m foresay.scripts.train PRESET --out RUN
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # model.dtype decides the precision.
