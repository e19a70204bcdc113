#!/bin/sh
# A task for each GPU of two nodes.   Usage: sbatch many-nodes.sbatch python train.py
#SBATCH --job-name=many-nodes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1

# Each task writes its own record, to a folder that all nodes share.
srun gisagent job run --summary --output gpu-reports -- "$@"
status=$?

# Where mpirun or a script of your own launches the work, write instead:
#   gisagent job run --all-nodes --summary --output gpu-reports -- mpirun python train.py

gisagent report gpu-reports --job "$SLURM_JOB_ID" || true
exit "$status"
