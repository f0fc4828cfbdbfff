#!/usr/bin/env bash
source "$(dirname "$0")/launch.bash"
handle_help train.py "PARTITION JOB_NAME CONFIG [WORK_DIR] [train.py options]" "$@"

(($# >= 3)) || exit_with_usage
# mmdet and mmpretrain take WORK_DIR here; mmseg does not.
if [[ ${4:--} != -* ]]; then set -- "${@:1:3}" --work-dir "${@:4}"; fi
launch_srun train.py "$@"
