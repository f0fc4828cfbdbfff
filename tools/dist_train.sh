#!/usr/bin/env bash
source "$(dirname "$0")/launch.bash"
handle_help train.py "CONFIG GPUS [train.py options]" "$@"

[[ ${2:-} =~ ^[0-9]+$ ]] || exit_with_usage
launch_torchrun train.py "$2" "$1" "${@:3}"
