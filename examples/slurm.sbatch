#!/bin/bash
# Several nodes, with requeue:  sbatch examples/slurm.sbatch --model M --data F [options of train.py]
# Submit it from the folder of train.py, on a file system that all nodes share. See docs/resuming.md.
# This file has never run under SLURM, only with stand-ins for srun and scontrol on one machine.
#SBATCH --job-name=plaintune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600

set -u
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
launch=(
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "$SLURM_GPUS_ON_NODE"
    --master_addr "$head" --master_port $((20000 + SLURM_JOB_ID % 10000))
)

# On a signal of its own, torchrun kills its workers 30 seconds later. Newer versions take this longer wait.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

# So on each node the warning goes straight to the workers, which finish their step, save, and exit.
on_each_node='
    torchrun --node_rank "$SLURM_NODEID" "$@" &
    agent=$!
    trap "pkill -USR1 -P $agent || kill $agent" USR1
    trap "kill $agent" TERM
    while wait $agent; status=$?; kill -0 $agent 2>/dev/null; do :; done
    exit $status
'

# With no --output_dir the folder is runs/job-ID, which a requeued job keeps.
# Leave out --overwrite_output_dir: with it, every requeue would start again.
output=$(mktemp)
trap 'rm -f "$output"' EXIT
srun --kill-on-bad-exit=1 --cpus-per-task "$SLURM_CPUS_ON_NODE" \
    bash -c "$on_each_node" torchrun "${launch[@]}" train.py "$@" > >(tee "$output") &
job=$!

# SLURM requeues a job that it pre-empts, but not one that reaches its time limit. One that saved nothing would only
# do the same again, for ever.
at_time_limit() {
    kill -USR1 "$job"
    wait "$job"
    sleep 1  # for tee
    if grep -q "Stopped and saved" "$output"; then
        scontrol requeue "$SLURM_JOB_ID"
    elif ! grep -q "^The model is in" "$output"; then
        echo "The time limit came before anything was saved, so the job is not requeued." >&2
        echo "Prepare the data first, with data.py and the same options, or raise --time." >&2
        exit 1
    fi
    exit
}
trap at_time_limit USR1
wait "$job"
