"""How the reproduce command treats the work directories of real runs."""

import shutil

import pytest

from mlt_mm.paper import find_tables
from mlt_mm.paper.reproduce import checks
from mlt_mm.paper.reproduce.jobs import ReproduceOptions, plan_jobs
from mlt_mm.paper.reproduce.rows import select_rows
from mlt_mm.paper.reproduce.status import get_job_statuses
from mlt_mm.paper.runs import UNFINISHED_PREFIX, judge

from .conftest import (
    CLASSIFIER,
    DETECTOR,
    RECORD,
    REMOVE_WEIGHTS,
    SCALARS,
    SEGMENTOR,
    list_log_dirs,
    replace_in_launch,
)


def plan_mlt_jobs(work_dirs, *table_names):
    rows = select_rows([table for name in table_names for table in find_tables(name)], ["mlt"])
    return plan_jobs(rows, ReproduceOptions(work_dirs.absolute(), cfg_options={"total_batch.size": 4}))


def get_status_descriptions(jobs):
    return [status.description for status in get_job_statuses(jobs, on_slurm=False).values()]


def test_job_status_skips_finished_and_resumes_unfinished_or_unscored_runs(work_dirs):
    (work_dirs / "imagenet").rename(work_dirs / CLASSIFIER)
    (work_dirs / "cityscapes").rename(work_dirs / SEGMENTOR)
    jobs = plan_mlt_jobs(work_dirs, "3", "5b")
    assert get_status_descriptions(jobs) == ["finished"] * 2

    for name in (CLASSIFIER, SEGMENTOR):
        shutil.rmtree(list_log_dirs(work_dirs / name)[-1])  # the resumed launch, and the test launch
    assert get_status_descriptions(jobs) == ["to resume from epoch_3.pth", "to resume from iter_2.pth"]
    assert [list(checks._check_existing_run(job)) for job in jobs] == [[], []]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (("epoch_3.pth", "epoch_2.pth"), f"not the final checkpoint of {CLASSIFIER}"),
        (REMOVE_WEIGHTS, "started from random weights"),
    ],
)
def test_existing_run_check_reports_wrong_pretrained_weights(work_dirs, edit, reason):
    work_dir = (work_dirs / "coco").rename(work_dirs / DETECTOR)
    job = plan_mlt_jobs(work_dirs, "4")[-1]
    replace_in_launch(work_dir, 0, SCALARS, r"(?s).+", "")
    replace_in_launch(work_dir, 0, RECORD, r'(Saving checkpoint at|"checkpoint_epoch":) 1', r"\1 0")
    assert judge(work_dir, job.name).reasons[0].startswith(UNFINISHED_PREFIX)
    assert list(checks._check_existing_run(job)) == []
    replace_in_launch(work_dir, 0, RECORD, *edit)
    assert reason in next(checks._check_existing_run(job))
