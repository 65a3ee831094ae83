#!/usr/bin/env bash
# A study on several nodes that outlives its time limit. It takes medkdu's own arguments:
#   sbatch examples/slurm.sh run bipolar data.root=BIOBD pretrain_data.root=BHB --out runs/a
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# torchrun passes TERM on to its processes, which save after the step that they are in.
warned=false
trap 'warned=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_PER_NODE##*:}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:${MASTER_PORT:-29500}" \
  -m medkdu "$@" &
step=$!

wait "$step"
status=$?
if $warned; then
  wait "$step" # the signal cut the first wait short
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
