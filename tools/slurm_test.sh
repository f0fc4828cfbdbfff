#!/usr/bin/env bash
source "$(dirname "$0")/launch.bash"
handle_help test.py "PARTITION JOB_NAME [CONFIG] WORK_DIR|CHECKPOINT [test.py options]" "$@"

(($# >= 3)) || exit_with_usage
launch_srun test.py "$@"
