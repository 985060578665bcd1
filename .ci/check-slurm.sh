#!/usr/bin/env bash
# Runs the sbatch examples under a real one-node Slurm, and checks that each result has the bytes
# that one process writes. It needs root, 4 GB in TMPDIR, and Debian's slurm-wlm, munge and iproute2.
#
#     sudo .ci/check-slurm.sh [BINARY]
#
# The cluster lives in namespaces of its own. Its only network is a private loopback, it cannot see
# a Slurm or munge that the machine already runs, and the kernel ends its processes with this script.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
grid=(--to megatron --tp 2 --pp 2 --ep 4 --etp 1)

fail() {
	echo "FAILED: $*" >&2
	[ -z "${work:-}" ] || tail -n 20 "$work"/*.log >&2 || true
	exit 1
}

# await runs a command until it succeeds, for a minute at most.
await() {
	local deadline=$((SECONDS + 60))
	until "$@"; do
		[ $SECONDS -lt $deadline ] || fail "still not true after a minute: $*"
		sleep 0.01
	done
}

start_cluster() {
	ip link set lo up
	hostname localhost
	mount -t tmpfs -o mode=755 tmpfs /run
	mkdir /run/munge /run/slurm-state /run/slurm-spool
	mungekey --create --keyfile=/run/munge/key
	munged --key-file=/run/munge/key --log-file="$work/munged.log" --seed-file=/run/munge/seed --force

	# With only a loopback, getaddrinfo finds no address unless IPv6 is allowed.
	cat >"$SLURM_CONF" <<-CONF
		ClusterName=moeckpt
		SlurmctldHost=localhost(127.0.0.1)
		CommunicationParameters=NoCtldInAddrAny,NoInAddrAny,EnableIPv6
		SlurmUser=root
		StateSaveLocation=/run/slurm-state
		SlurmdSpoolDir=/run/slurm-spool
		SlurmctldLogFile=$work/slurmctld.log
		SlurmdLogFile=$work/slurmd.log
		ProctrackType=proctrack/linuxproc
		TaskPlugin=task/none
		MpiDefault=none
		SelectType=select/cons_tres
		SelectTypeParameters=CR_CPU
		SchedulerParameters=batch_sched_delay=0,sched_interval=1
		SlurmdParameters=config_overrides
		NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=16384
		PartitionName=main Nodes=localhost Default=YES
	CONF
	slurmctld
	slurmd
	await node_is_idle
}

node_is_idle() { [ "$(sinfo --noheader --format=%T 2>/dev/null)" = idle ]; }
queue_is_empty() { [ -z "$(squeue --noheader)" ]; }
submit() { sbatch --quiet --cpus-per-task=1 --output="$work/job-%j.log" "$@"; }

expect_same() {
	diff --recursive --brief alone "$1" || fail "$1 differs from the output of one process"
	[ ! -e "$1.partial" ] || fail "$1.partial was left behind"
	rm -r "$1"
	echo "ok: $2"
}

check_srun() {
	submit --wait --nodes=1 --ntasks-per-node=2 "$root/docs/examples/convert.sbatch" model srun "${grid[@]}" --verify ||
		fail "the srun job failed"
	grep -qi 'part 1/2' job-*.log || fail "the tasks did not share the work"
	expect_same srun "two tasks under srun"
}

# kill_writer kills the process that holds a part's lock, as the out-of-memory killer might.
kill_writer() {
	local pid
	pid=$(lslocks --noheadings --raw --output PID,PATH | awk -v lock="$work/$1" '$2 == lock { print $1 }')
	[ -n "$pid" ] && kill -KILL "$pid"
}

check_array() {
	local job=("$root/docs/examples/convert-array.sbatch" model array "${grid[@]}" --verify)
	submit --array=1-3 "${job[@]}"
	await kill_writer array.partial/part-1.lock
	await queue_is_empty
	[ ! -e array ] || fail "the output was published without the killed task"
	submit --wait --array=2 "${job[@]}" || fail "the rerun failed"
	expect_same array "an array of three tasks, of which one was killed and rerun alone"
}

# Slurm sets SLURM_NTASKS here too, although it starts only one process.
check_batch() {
	submit --wait --ntasks=2 --wrap "moeckpt convert model batch ${grid[*]} --part auto" || fail "the batch script failed"
	expect_same batch "a batch script without srun"
}

inside_namespaces() {
	[ $$ -eq 1 ] || fail "--inside is for this script's own use"
	work=$1
	cd "$work"
	unset "${!SLURM_@}" "${!SBATCH_@}" RANK WORLD_SIZE JOB_COMPLETION_INDEX
	export PATH=$work:$PATH SLURM_CONF=$work/slurm.conf
	start_cluster

	# Large enough that a task is still writing when it is killed.
	echo '{"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 48, "vocab_size": 8000}' >config.json
	moeckpt synth model --like config.json --quiet >/dev/null
	moeckpt convert model alone "${grid[@]}" --quiet >/dev/null
	check_srun
	check_array
	check_batch
	echo "All checks passed under $(sinfo --version)."
}

if [ "${1:-}" = --inside ]; then
	inside_namespaces "$2"
	exit
fi
[ "$(id -u)" -eq 0 ] || fail "run this as root"
hash slurmctld slurmd sbatch munged ip || fail "first run: apt-get install slurm-wlm munge iproute2"
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
if [ $# -gt 0 ]; then
	cp "$1" "$scratch/moeckpt"
else
	go -C "$root" build -o "$scratch/moeckpt" ./cmd/moeckpt
fi
unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$root/.ci/check-slurm.sh" --inside "$scratch"
