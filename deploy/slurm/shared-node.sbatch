#!/bin/sh
# One GPU of a node that other jobs use too.   Usage: sbatch shared-node.sbatch python train.py
#SBATCH --job-name=shared-node
#SBATCH --nodes=1
#SBATCH --gres=gpu:1

# The DCGM group holds this job's card alone, whatever DCGM calls it. Without DCGM, leave the
# flag out: the report is as complete.
exec gisagent job run --summary --dcgm-group --output gpu-reports -- "$@"
