#!/usr/bin/env bash
source "$(dirname "$0")/launch.bash"
handle_help test.py "[CONFIG] WORK_DIR|CHECKPOINT GPUS [test.py options]" "$@"

if [[ ${3:-} =~ ^[0-9]+$ ]]; then
    launch_torchrun test.py "$3" "$1" "$2" "${@:4}"
elif [[ ${2:-} =~ ^[0-9]+$ ]]; then
    launch_torchrun test.py "$2" "$1" "${@:3}"
fi
exit_with_usage
