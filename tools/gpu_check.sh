#!/usr/bin/env bash
# Runs the tests and benchmarks that need a GPU, in order of importance. Uses up to two GPUs, and no network.
# Usage: gpu_check.sh [STEP ...]. Each step's log and result go to $OUTPUT_DIRECTORY as it ends.
set -euo pipefail
tools=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python}
all_steps=(doctor execution backbone recipes iterations other_tests compiled)
export PYTHONUNBUFFERED=1

run_tests() {
    if [[ $tools == */tools ]]; then
        (cd "$tools/.." && "$python" -m pytest -m gpu --verbose -ra --durations=5 "$@")
    else
        echo "The GPU tests are not run: they come with a checkout of mlt-mm."
    fi
}

run_benchmark() {
    "$python" "$tools/benchmark.py" --quick --work-dir "$output_directory/$1" --backend triton --cuda-graphs "${@:2}"
}

recipe_tests=(tests/gpu/test_training.py tests/engine/test_host_reads.py)
check_doctor() { "$python" "$tools/doctor.py"; }
check_execution() { run_tests tests/execution; }
check_recipes() { run_tests "${recipe_tests[@]}"; }
check_backbone() { run_benchmark backbone --parts backbone --all-paths; }
check_iterations() { run_benchmark iterations --parts iterations; }
check_other_tests() { run_tests tests --ignore=tests/execution "${recipe_tests[@]/#/--ignore=}"; }
check_compiled() { run_benchmark compiled --parts backbone --compile; }

if (($# == 0)); then set -- "${all_steps[@]}"; fi
usage="usage: ${MLT_COMMAND:-$0} [STEP ...], where a step is one of: ${all_steps[*]}"
for step; do
    if [[ $step == -h || $step == --help ]]; then
        echo "$usage"
        exit 0
    elif [[ " ${all_steps[*]} " != *" $step "* ]]; then
        echo "$usage" >&2
        exit 2
    fi
done
# Without a GPU, pytest would skip every test and report success.
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "error: torch sees no GPU.")'
mkdir -p "${OUTPUT_DIRECTORY:=work_dirs/gpu-check}"
output_directory=$(cd "$OUTPUT_DIRECTORY" && pwd)

status=0
for step; do
    start=$SECONDS result=passed
    "check_$step" 2>&1 | tee "$output_directory/$step.log" || { result=FAILED status=1; }
    echo "$step: $result in $((SECONDS - start)) s" | tee -a "$output_directory/summary.txt"
done
exit $status
