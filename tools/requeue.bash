# Requeues the current Slurm batch job if it is in the GraceTime of a pre-emption. Run it before exiting:
# before 24.05, Slurm records a job that exits within its GraceTime as failed, and does not requeue it.
[[ -n ${SLURM_JOB_ID:-} ]] || exit 0
# One task of an array has the array's own id, which scontrol takes for all the tasks.
job_id=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job_id=${job_id:-$SLURM_JOB_ID}
job=$(scontrol --oneliner show job "$job_id") || exit
for field in JobState=RUNNING BatchFlag=1 Requeue=1 'PreemptTime=[^N]'; do
    [[ $job =~ [[:space:]]$field ]] || exit 0
done
echo "Slurm is pre-empting job $job_id. Requeueing it." >&2
scontrol requeue "$job_id"
