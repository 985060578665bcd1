#!/bin/sh
# Times the MoE block in transformers and in our kernels, on the same GPU, and prints the ratios.
#
#     bench/gpu/run.sh [BINARY]
#
# BINARY comes from `go test -c ./kernels/cuda`, for a GPU machine without Go.
set -eu
here=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
binary=${1:-$scratch/cuda.test}
[ $# -gt 0 ] || go test -c -o "$binary" "$here/../../kernels/cuda"

"${PYTHON:-python3}" "$here/moe_block.py" >"$scratch/theirs"
MOECKPT_NEED_GPU=1 "$binary" -test.run '^$' -test.bench MoEBlock -test.benchtime 200x -test.count 5 >"$scratch/ours" ||
	{ cat "$scratch/ours" >&2; exit 1; }

# The median of the five batches, in milliseconds.
ours() { grep "tokens=$1/$2" "$scratch/ours" | sort -n -k3 | awk 'NR == 3 { print $3 / 1e6 }'; }

nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
echo "tokens  transformers ms  bf16 ms  speed-up  hi+lo ms"
while read -r tokens theirs; do
	echo "$tokens $theirs $(ours "$tokens" bf16) $(ours "$tokens" hilo)" |
		awk '{ printf "%6d %16.3f %8.3f %8.2fx %9.3f\n", $1, $2, $3, $2 / $3, $4 }'
done <"$scratch/theirs"
