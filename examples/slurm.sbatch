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

# By default torchrun dies of SIGUSR1, and kills its workers 30 seconds after any signal that it passes on.
# The time-out must cover a step and a save, and lie within the 600 seconds of warning above.
launch=(
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "$SLURM_GPUS_ON_NODE"
    --master_addr "$head" --master_port $((20000 + SLURM_JOB_ID % 10000))
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 --shutdown-timeout 540
)

# With no --output_dir the folder is runs/job-ID, which a requeued job keeps.
# Leave out --overwrite_output_dir: with it, every requeue would start again.
srun --kill-on-bad-exit=1 --cpus-per-task "$SLURM_CPUS_ON_NODE" \
    bash -c 'exec torchrun --node_rank "$SLURM_NODEID" "$@"' torchrun "${launch[@]}" train.py "$@" &
job=$!

# SLURM requeues a job that it pre-empts, but not one that reaches its time limit.
trap 'kill -USR1 "$job"; wait "$job"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$job"
