#!/usr/bin/env bash
# One run on several nodes. With erl's virtual environment active, from a folder on a shared file system:
#
#     sbatch examples/slurm.sbatch paper/sokoban run.dir=runs/sokoban
#
# The arguments go to erl-train. SIGTERM makes it save and stop, and the same command resumes, so a job that is
# preempted or reaches its time limit is queued again and goes on.
#SBATCH --job-name=erl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@900
set -euo pipefail

# Every node reads the run folder, the model and the cache, so all three are on the shared file system.
export HF_HOME=${HF_HOME:-$PWD/data/models} ERL_CACHE=${ERL_CACHE:-$PWD/data/cache}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Slurm sends USR1 to this script 15 minutes before the limit. Without --batch, scancel signals only srun's step.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# At preemption the step gets its own SIGTERM. This script stays, or Slurm would end the step in mid-save.
trap : TERM

# torchrun kills its ranks 30 seconds after its own SIGTERM. So on each node a shell signals the ranks in its place.
# The variable is for a cluster that signals every process. torch 2.11 ignores it.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840
on_a_node() {
    torchrun "$@" &
    local launcher=$!
    trap 'pkill -TERM --parent "$launcher" || kill "$launcher"' TERM
    while kill -0 "$launcher" 2> /dev/null; do wait "$launcher" || true; done
    wait "$launcher"
}
srun bash -c "$(declare -f on_a_node); on_a_node \"\$@\"" erl \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --no-python erl-train "$@" &
step=$!

# A trapped signal ends `wait` early.
while kill -0 "$step" 2> /dev/null; do wait "$step" || true; done
if "$out_of_time"; then
    scontrol requeue "$SLURM_JOB_ID"
else
    wait "$step"
fi
