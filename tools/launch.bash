# Sourced by the dist_* and slurm_* scripts. PYTHON names the interpreter.
set -euo pipefail

TOOLS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# A checkout runs its own code. In a wheel, this directory has another name.
if [[ $TOOLS == */tools ]]; then export PYTHONPATH="$TOOLS/..${PYTHONPATH:+:$PYTHONPATH}"; fi

# handle_help TOOL USAGE ARG...: sets the usage line, and answers --help with it and TOOL's options.
handle_help() {
    USAGE="usage: ${MLT_COMMAND:-$0} $2"
    local argument
    for argument in "${@:3}"; do
        if [[ $argument == -h || $argument == --help ]]; then
            printf '%s\n\n' "$USAGE"
            exec "${PYTHON:-python}" "$TOOLS/$1" --help
        fi
    done
}

exit_with_usage() {
    echo "$USAGE" >&2
    exit 2
}

# check_arguments TOOL ARG...: reports a usage error once, before the ranks start or the job waits in a queue.
# Other failures are ignored: on a login node, PYTHON may name an interpreter that only the job has.
check_arguments() {
    local message status=0
    message=$("${PYTHON:-python}" "$TOOLS/_command.py" "$@" 2>&1 </dev/null) || status=$?
    if ((status == 2)); then
        echo "$message" >&2
        exit 2
    fi
}

# launch_torchrun TOOL PROCESSES ARG...
launch_torchrun() {
    check_arguments "$1" "${@:3}"
    local rendezvous
    if [[ ${NNODES:-1} == 1 && -z ${PORT:-} ]]; then
        # Port 0 selects a free port. Unlike --standalone, this needs no host name that resolves.
        rendezvous=(--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:0 --local_addr=127.0.0.1)
    else
        # All nodes need the same port before the rendezvous. Under Slurm, it is derived from the job ID.
        local port=${PORT:-${SLURM_JOB_ID:+$((10000 + SLURM_JOB_ID % 19000))}}
        rendezvous=(--node_rank="${NODE_RANK:-0}" --master_addr="${MASTER_ADDR:-127.0.0.1}")
        rendezvous+=(--master_port="${port:-29500}")
    fi
    exec "${PYTHON:-python}" -m torch.distributed.run --nnodes="${NNODES:-1}" --nproc_per_node="$2" \
        "${rendezvous[@]}" "$TOOLS/$1" "${@:3}" --launcher pytorch
}

# launch_srun TOOL PARTITION JOB_NAME ARG...
launch_srun() {
    check_arguments "$1" "${@:4}"
    local gpus=${GPUS:-8}
    local per_node=${GPUS_PER_NODE:-$((gpus < 8 ? gpus : 8))}
    if [[ -n ${PORT:-} ]]; then export MASTER_PORT=$PORT; fi
    # SRUN_ARGS is a list of options, so it stays unquoted.
    run_srun --partition="$2" --job-name="$3" --ntasks="$gpus" --ntasks-per-node="$per_node" \
        --gres="gpu:$per_node" --cpus-per-task="${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
        "${PYTHON:-python}" -u "$TOOLS/$1" "${@:4}" --launcher slurm
}

# run_srun ARG...: runs srun, forwards signals to its tasks, and exits with its status or the signal's.
# srun kills the tasks on SIGTERM and SIGHUP, so it runs in its own session, which does not receive them.
# With --disable-status it forwards SIGINT, on which training saves a checkpoint and exits.
run_srun() {
    local status=0 signal_status=
    (trap - INT && exec setsid srun --disable-status "$@") <&0 &
    local srun_pid=$!
    trap 'interrupt_srun 130' INT
    # Only once: a second SIGINT would abort the save.
    trap '[[ -n $signal_status ]] || interrupt_srun 143' TERM
    trap '[[ -n $signal_status ]] || interrupt_srun 129' HUP
    trap '[[ -n $signal_status ]] || interrupt_srun 131' QUIT
    # `wait` also returns when a trap runs.
    while kill -0 "$srun_pid" 2>/dev/null; do wait "$srun_pid" || true; done
    wait "$srun_pid" || status=$?
    if ((status == 0)); then exit 0; fi
    # For tasks that were signalled before training could handle it, and for test.py.
    bash "$TOOLS/requeue.bash" || true
    exit "${signal_status:-$status}"
}

# interrupt_srun EXIT_STATUS
interrupt_srun() {
    signal_status=${signal_status:-$1}
    kill -INT "$srun_pid" 2>/dev/null || true
}
