#!/usr/bin/env bash
# From a clone, with foresay's environment active: sbatch launch/slurm.sh PRESET --out RUN [--set key=value]...
# Five minutes before its time limit, the job is told to stop and leaves a checkpoint. Submit it again to go on.
#SBATCH --job-name=foresay
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=TERM@300
set -euo pipefail

# That signal goes to the tasks and not to srun, which would answer it by killing them.
# accelerate passes it on, and by default would wait only 30 seconds for the checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Single quotes, since each node has to read its own SLURM_NODEID.
exec srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - \
  --config_file launch/several-machines.yaml \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$first" \
  --main_process_port "${MASTER_PORT:-29500}" \
  -m foresay.scripts.train "$@" --resume
