#!/bin/bash
# Runs any orchestrator command as a Slurm job that saves before its time ends, and then continues.
#
#     sbatch --time=4:00:00 --gpus-per-node=1 train.sbatch +experiment=fashion_mnist
#
#SBATCH --job-name=orchestrator
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

python -m orchestrator "$@" &
command=$!
# Slurm warns only this shell. SIGTERM reaches the command too, and the job ends when the shell does.
trap 'kill -USR1 $command' USR1
trap : TERM

while kill -0 $command 2>/dev/null; do wait $command; done
wait $command
status=$?

# The command stopped for the warning. Slurm itself requeues only after preemption or a lost node.
if [ $status -eq $((128 + $(kill -l USR1))) ]; then
    # In an array, one task's SLURM_JOB_ID is that of the whole array.
    if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
