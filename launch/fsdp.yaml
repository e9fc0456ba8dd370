# One machine, with the model split over its GPUs. For textworld-8b, textworld-30b and textworld-70b:
# accelerate launch --config_file launch/fsdp.yaml --num_processes GPUS -m foresay.scripts.train PRESET --out RUN
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_activation_checkpointing: true
num_machines: 1
num_processes: 8
mixed_precision: "no"  # model.dtype decides the precision.
