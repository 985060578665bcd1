#!/bin/sh
# Converts a checkpoint as a job array, whose tasks need not run at the same time. The arguments are
# those of `moeckpt convert`:
#
#     sbatch docs/examples/convert-array.sbatch SRC DST --to megatron-dist --verify
#
# If task 5 fails, run it again alone:
#
#     sbatch --array=5 docs/examples/convert-array.sbatch SRC DST --to megatron-dist --verify
#
#SBATCH --job-name=moeckpt
#SBATCH --array=0-15
#SBATCH --cpus-per-task=16
#SBATCH --mem=8G
#SBATCH --time=1:00:00

exec moeckpt convert "$@" --part auto
