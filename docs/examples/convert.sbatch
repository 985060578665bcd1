#!/bin/sh
# Converts a checkpoint on several nodes at once. The arguments are those of `moeckpt convert`:
#
#     sbatch --nodes 16 docs/examples/convert.sbatch SRC DST --to megatron --tp 8 --pp 8 --ep 64 --etp 1 --verify
#
# If it stops, submit it again on as many nodes: it goes on from what was durable.
#
#SBATCH --job-name=moeckpt
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=8G
#SBATCH --time=1:00:00

# Since Slurm 22.05, srun does not inherit --cpus-per-task.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" moeckpt convert "$@" --part auto
