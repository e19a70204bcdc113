#!/bin/sh
# Every GPU of one node.   Usage: sbatch all-gpus.sbatch python train.py
#SBATCH --job-name=all-gpus
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --gres=gpu:4

# With exec, a signal for the batch script (--signal=B:USR1@60) reaches the command.
exec gisagent job run --summary --output gpu-reports -- "$@"
