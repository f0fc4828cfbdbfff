"""The reproduce command, with fake train and Slurm commands."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import URLError

import pytest
import torch
from safetensors.torch import save_file

from mlt_mm import MLT
from mlt_mm.paper import TABLES, find_tables
from mlt_mm.paper.reproduce import checks
from mlt_mm.paper.reproduce import status as job_status
from mlt_mm.paper.reproduce.rows import select_rows
from mlt_mm.paper.runs import RunValidationResult, judge

from ...helpers import SMALL, build_training_config
from ...mock_hub import serve_mock_hub  # noqa: F401  (the `hub` fixture)
from .conftest import get_option_value, read_train_calls

IMAGENET = "mlt_8xb16-200e_in1k"
COCO = "mask-rcnn_mlt_fpn_8xb1-ms-1x_coco"
ADE20K = "upernet_mlt_8xb2-160k_ade20k-512x512"
CITYSCAPES = "fpn_mlt_4xb2-80k_cityscapes-512x1024"
ABLATIONS = ["fpn_mlt-mlp-no-iie_4xb2-40k_cityscapes-512x1024", "fpn_mlt-mlp_4xb2-40k_cityscapes-512x1024"]
LOCAL_ARGS = ("--gpus", 1, "--trial")
SLURM_ARGS = ("--slurm", "gpu", "--trial")
SPECIAL_DIRECTORY = 'it\'s 100% "$(touch oops)" `touch oops`; {runs}'


@pytest.fixture
def skip_data_check(monkeypatch):
    monkeypatch.setattr(checks, "_check_data", lambda job: None)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    file = tmp_path_factory.mktemp("weights") / "ready.pth"
    torch.save(MLT().state_dict(), file)
    return file


def write_checkpoint(name, file, **meta):
    Path("work_dirs", name).mkdir(parents=True, exist_ok=True)
    torch.save(dict(meta=meta, state_dict={}), Path("work_dirs", name, file))


def get_error_message(reproduce, *args):
    with pytest.raises(SystemExit) as error_info:
        reproduce(*args)
    return str(error_info.value)


def parse_plan(output):
    """Return the non-empty cells in each row of the job table."""
    return [re.split(" {2,}", line.strip()) for line in output.split("\n\n")[0].splitlines()[2:]]


def read_sbatch_options(job_id):
    return dict(line.partition("=")[::2] for line in Path(f"jobs/{job_id}/options").read_text().splitlines())


def set_queue_state(job_id, old, new):
    Path("queue").write_text(Path("queue").read_text().replace(f"|{job_id}|{old}", f"|{job_id}|{new}"))


def test_select_rows_by_keyword_label_or_config():
    def select_labels(table, *selectors):
        return [row.label for _, row in select_rows(find_tables(table), selectors)]

    assert select_labels("3", "mlt") == ["MLT"]
    assert select_labels("7", "mlt") == [row.label for name in ("7a", "7b") for row in TABLES[name].rows]
    assert select_labels("4", "all") == ["R-18", "R-50", "PVT-T", "Swin-T", "MLT"]
    assert select_labels("4", "swin-t", COCO) == ["Swin-T", "MLT"]
    with pytest.raises(ValueError, match="ResT-S has no config, because no toolbox implements ResT"):
        select_labels("4", "ResT-S")
    with pytest.raises(ValueError, match=r"no row 'Swin'\. Choose from: all; R-18; R-50"):
        select_labels("4", "Swin")


def test_imagenet_job_runs_once_and_provides_pretrained_weights(reproduce, data, weights):
    output = reproduce(
        "--table", 5, 3, 4, *LOCAL_ARGS, "--work-dir", SPECIAL_DIRECTORY, "--accumulate", "ade20k=4"
    )
    assert list(read_train_calls()) == [IMAGENET, ADE20K, CITYSCAPES, COCO]
    assert len(Path("calls").read_text().splitlines()) == 4
    assert "the train set has 32 images, but the official set has 1,281,167" in output
    assert shlex.split(output.splitlines()[-1])[2:] == [
        SPECIAL_DIRECTORY,
        *["--table", "5", "--table", "3", "--table", "4"],
    ]

    (final_checkpoint := Path(SPECIAL_DIRECTORY, IMAGENET, "epoch_200.pth").absolute()).symlink_to(weights)
    cfg = build_training_config(*read_train_calls()[ADE20K])
    assert cfg.model.backbone.init_cfg.checkpoint == str(final_checkpoint)
    assert cfg.work_dir == str(Path(SPECIAL_DIRECTORY, ADE20K).absolute())
    assert cfg.train_dataloader.dataset.data_root == str(data["ade20k"])
    assert (cfg.train_dataloader.batch_size, cfg.accumulate) == (16, 4)
    assert not Path("oops").exists()


@pytest.mark.usefixtures("skip_data_check")
class TestLocal:
    def test_dry_run_writes_nothing_and_prints_valid_commands(self, reproduce):
        output = reproduce("--table", 4, "--dry-run", *LOCAL_ARGS, "--work-dir", SPECIAL_DIRECTORY)
        assert parse_plan(output) == [
            ["1", IMAGENET, "to start", "1 CPU rank", "128"],
            ["2", COCO, "to start", "1 CPU rank", "8", "job 1"],
        ]
        assert "Job 1: pretraining for other jobs\n" in output
        assert "Job 2: Table 4, MLT\n" in output
        assert not (read_train_calls() or Path(SPECIAL_DIRECTORY).exists())
        subprocess.run(
            [line for line in output.splitlines() if "train.py" in line][1], shell=True, check=True
        )
        assert (
            get_option_value("--pretrained", read_train_calls()[COCO])
            == f"{Path.cwd()}/{SPECIAL_DIRECTORY}/{IMAGENET}/epoch_200.pth"
        )

    def test_gpu_count_defaults_to_largest_divisor_of_batch_size(self, reproduce, monkeypatch):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
        output = reproduce("--table", 4, "--dry-run", "--gpus", "coco=8")
        assert f"{IMAGENET}.py 4 --work-dir" in output
        assert "This machine has only 6 GPUs" in output

    @pytest.mark.parametrize("status", [1, 143])
    def test_failed_job_blocks_only_dependent_jobs(self, status, reproduce):
        Path("outcomes").write_text(json.dumps({IMAGENET: status}))
        message = get_error_message(reproduce, "--table", 4, "6b", *LOCAL_ARGS)
        assert list(read_train_calls()) == [IMAGENET, *ABLATIONS]
        assert f"{IMAGENET}: exited with code {status}" in message
        assert f"{COCO}: not started, because it depends on {IMAGENET}" in message

    def test_sigterm_waits_for_checkpoint_and_starts_no_more_jobs(self, reproduce):
        Path("outcomes").write_text(json.dumps({ABLATIONS[0]: "stop the parent"}))
        assert get_error_message(reproduce, "--table", "6b", *LOCAL_ARGS) == "143"
        assert Path("saved").exists()
        assert list(read_train_calls()) == ABLATIONS[:1]

    def test_finished_job_is_skipped_and_provides_weights(self, reproduce, weights, monkeypatch):
        def judge_imagenet_as_finished(work_dir, name):
            return RunValidationResult(work_dir, name, ()) if name == IMAGENET else judge(work_dir, name)

        monkeypatch.setattr(job_status, "judge", judge_imagenet_as_finished)
        assert "no checkpoint file at" in get_error_message(reproduce, "--table", 4, "--gpus", 1)
        (final_checkpoint := Path("work_dirs", IMAGENET, "epoch_200.pth").absolute()).parent.mkdir(
            parents=True
        )
        final_checkpoint.symlink_to(weights)
        assert parse_plan(reproduce("--table", 4, "--gpus", 1))[0] == ["1", IMAGENET, "finished"]
        assert {
            name: get_option_value("--pretrained", call) for name, call in read_train_calls().items()
        } == {COCO: str(final_checkpoint)}

    def test_unfinished_run_resumes_without_imagenet_job(self, reproduce):
        write_checkpoint(COCO, "epoch_3.pth", total_batch=16)
        assert "has a total batch size of 16 instead of 8" in get_error_message(
            reproduce, "--table", 4, *LOCAL_ARGS
        )
        write_checkpoint(COCO, "epoch_3.pth", total_batch=8)
        assert "contains a different run (there is no training log" in get_error_message(
            reproduce, "--table", 4, "--gpus", 1
        )
        assert "to resume from epoch_3.pth" in reproduce("--table", 4, *LOCAL_ARGS)
        assert list(read_train_calls()) == [COCO]
        assert "--resume" in read_train_calls()[COCO]
        assert "--pretrained" not in read_train_calls()[COCO]

    def test_deviating_run_is_finished_after_final_validation(self, reproduce):
        short_run_args = ("--table", 3, "--cfg-options", "train_cfg.max_epochs=30", "--gpus", 1)
        write_checkpoint(IMAGENET, "epoch_30.pth", iter=60)
        Path("work_dirs", IMAGENET, "last_validation").write_text("58")
        assert "to resume from epoch_30.pth" in reproduce(*short_run_args, "--trial", "--dry-run")
        Path("work_dirs", IMAGENET, "last_validation").write_text("60")
        assert "finished (--trial)" in reproduce(*short_run_args, "--trial")
        assert "train_cfg.max_epochs is 30, but the row uses 200" in get_error_message(
            reproduce, *short_run_args
        )
        assert not read_train_calls()

    def test_smoke_test_uses_own_weights_and_finishes_no_job(self, reproduce):
        assert "The smoke tests passed" in reproduce("--table", 4, "--smoke-test")
        assert all("--smoke-test" in call for call in read_train_calls().values())
        assert get_option_value("--pretrained", read_train_calls()[COCO]).endswith(
            f"{IMAGENET}/smoke-test/epoch_1.pth"
        )
        write_checkpoint(f"{IMAGENET}/smoke-test", "epoch_1.pth")
        assert [row[2] for row in parse_plan(reproduce("--table", 4, "--dry-run"))] == ["to start"] * 2

    def test_pretrained_flag_replaces_imagenet_job(self, reproduce, weights):
        reproduce("--table", 4, "--gpus", 1, "--pretrained", weights)
        assert {
            name: get_option_value("--pretrained", call) for name, call in read_train_calls().items()
        } == {COCO: str(weights)}

    def test_hub_weights_are_pinned_to_commit(self, reproduce, weights, hub):
        Path("published").mkdir()
        save_file(torch.load(weights), "published/model.safetensors")
        commit = hub.push("lab/mlt", "published")
        reproduce("--table", 4, "--gpus", 1, "--pretrained", "hf-hub:lab/mlt")
        assert get_option_value("--pretrained", read_train_calls()[COCO]) == f"hf-hub:lab/mlt@{commit}"

    def test_failed_weight_download_starts_no_job(self, reproduce, monkeypatch):
        def raise_network_error(url):
            raise URLError("no route")

        monkeypatch.setattr(checks, "read_checkpoint", raise_network_error)
        message = get_error_message(reproduce, "--table", 4, "--rows", "R-18", *LOCAL_ARGS)
        assert "torchvision://resnet18 could not be downloaded" in message
        assert not read_train_calls()

    @pytest.mark.parametrize(
        ("lock", "cause", "expected_jobs"),
        [(".lock", "running elsewhere (process 7)", ABLATIONS), (".reserved", "Another reproduce.py", [])],
    )
    def test_locked_work_dir_gets_no_second_job(self, lock, cause, expected_jobs, reproduce):
        (file := Path("work_dirs", IMAGENET, lock)).parent.mkdir(parents=True)
        file.write_text("process 7")
        lock_script = (
            f"import os; os.lockf(os.open('{file}', os.O_RDWR), os.F_LOCK, 0); print(flush=True); input()"
        )
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-c", lock_script], **pipes) as lock_owner:
            lock_owner.stdout.readline()
            assert cause in get_error_message(reproduce, "--table", 4, "6b", *LOCAL_ARGS)
            lock_owner.communicate(b"\n")
        assert list(read_train_calls()) == expected_jobs


@pytest.mark.usefixtures("skip_data_check")
class TestSlurm:
    def test_jobs_are_submitted_once_with_gpus_and_dependencies(self, reproduce, monkeypatch):
        command = (
            "--table",
            4,
            "6b",
            *SLURM_ARGS,
            "--gpus",
            "imagenet=16",
            "--sbatch=--time=2-0 --comment='a b'",
        )
        reproduce(*command)
        keys = ("--nodes", "--ntasks", "--gres", "--dependency")
        assert [[read_sbatch_options(job_id)[key] for key in keys] for job_id in range(101, 105)] == [
            ["2", "16", "gpu:8", "singleton"],
            ["1", "8", "gpu:8", "afterok:101,singleton"],
            *[["1", "4", "gpu:4", "singleton"]] * 2,
        ]
        assert (read_sbatch_options(102)["--comment"], read_sbatch_options(102)["--kill-on-invalid-dep"]) == (
            "a b",
            "yes",
        )

        monkeypatch.setenv("SQUEUE_PARTITION", "another")
        assert "pending as Slurm job 102" in reproduce(*command)
        assert "pending as Slurm job 101" in get_error_message(reproduce, "--table", 3, *LOCAL_ARGS)
        assert len(list(Path("jobs").iterdir())) == 4
        assert not read_train_calls()

    def test_dependent_job_waits_and_is_resubmitted_after_failure(self, reproduce):
        reproduce("--table", 3, *SLURM_ARGS)
        set_queue_state(101, "PENDING", "RUNNING")
        assert f"Queued {COCO} as job 102, after 101" in reproduce("--table", 4, *SLURM_ARGS)
        set_queue_state(101, "RUNNING", "FAILED")
        assert f"Queued {COCO} as job 104, after 103" in reproduce("--table", 4, *SLURM_ARGS)
        assert "|102|CANCELLED" in Path("queue").read_text()

    @pytest.mark.parametrize("status", [0, 143])
    def test_batch_script_quotes_paths_and_returns_exit_code(self, status, reproduce):
        reproduce("--table", 3, *SLURM_ARGS, "--gpus", 2, "--work-dir", SPECIAL_DIRECTORY)
        Path("outcomes").write_text(json.dumps({IMAGENET: status}))
        directory = Path(read_sbatch_options(101)["--chdir"])
        assert (
            subprocess.run(["bash", Path("jobs/101/script").absolute()], cwd=directory).returncode == status
        )
        assert (
            get_option_value("--work-dir", read_train_calls()[IMAGENET])
            == str(directory)
            == f"{Path.cwd()}/{SPECIAL_DIRECTORY}/{IMAGENET}"
        )
        assert {"--ntasks=2", "--gres=gpu:2"} <= set(Path("srun-options").read_text().split())
        assert not list(Path().rglob("oops"))

    def test_batch_script_requeues_before_time_limit_and_waits_for_checkpoint(self, reproduce):
        reproduce("--table", 3, *SLURM_ARGS, "--gpus", 1)
        assert read_sbatch_options(101)["--signal"] == "B:USR1@120"
        Path("outcomes").write_text(json.dumps({IMAGENET: "wait for requeue"}))
        with subprocess.Popen(["bash", "jobs/101/script"], env={**os.environ, "SLURM_JOB_ID": "101"}) as job:
            for file, signal_number in (("calls", signal.SIGUSR1), ("scontrol-call", signal.SIGTERM)):
                while not Path(file).exists() and job.poll() is None:
                    time.sleep(0.02)
                job.send_signal(signal_number)
            Path("requeued").touch()
        assert (job.returncode, Path("saved").exists()) == (143, True)
        assert Path("scontrol-call").read_text() == "requeue 101\n"


def test_checks_report_all_problems_before_submission(reproduce, data):
    torch.save(MLT(**SMALL).state_dict(), "small.pth")
    Path("flat/leftImg8bit").parent.mkdir()
    Path("flat/leftImg8bit").symlink_to(data["cityscapes"] / "leftImg8bit")
    for split in ("train", "val"):
        Path("flat/gtFine", split, "toytown").mkdir(parents=True)
    message = get_error_message(
        reproduce,
        *("--table", 4, 5, "--slurm", "closed", "--pretrained", "small.pth"),
        *("--gpus", "coco=16", "ade20k=1", "--accumulate", "ade20k=16"),
        *("--data-root", "coco=nowhere", "cityscapes=flat"),
    )
    for problem in (
        "size 8 is not divisible by 16 GPUs. Pass --gpus coco=N, where N is one of 1, 2, 4, 8",
        "UPerHead applies BatchNorm after global pooling",
        "small.pth do not match this model",
        "nowhere/annotations/instances_train2017.json",
        "Run tools/prepare_data.py",
        "the val set has 5 images, but the official set has 2,000",
        "sbatch failed: sbatch: error: invalid partition",
    ):
        assert problem in message
    assert not (Path("jobs").exists() or Path("work_dirs").exists())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "No GPU is visible"),
        (["--pretrained", "some.pth"], "None of the selected rows uses"),
        (["--cfg-options", "train_dataloder.num_workers=2"], "train_dataloader"),
        (["--slurm", "gpu", "--sbatch=--array=1-3"], "--array=1-3 conflicts with"),
        (["--slurm", "gpu", "--gpus-per-node", "3"], "--gpus (8) must be a multiple of --gpus-per-node (3)"),
    ],
)
def test_invalid_options_are_rejected(args, message, reproduce, skip_data_check):
    assert message in get_error_message(reproduce, "--table", 3, *args)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--table", "8"], "--table: invalid choice: '8'"),
        (["--data-root", "/data"], "--data-root: expected DATASET=VALUE"),
        (["--gpus", "coco=0"], "--gpus: expected a positive integer; got '0'"),
        (["--pretrained", "none"], "is not the paper's recipe"),
        (["--cfg-options", "train_dataloader.batch_size=3"], "--cfg-options does not accept"),
        (["--slurm", "gpu", "--sbatch='"], "is not valid shell syntax"),
    ],
)
def test_parser_rejects_invalid_values(args, message, reproduce, capsys):
    assert get_error_message(reproduce, "--table", 3, *args) == "2"
    assert message in capsys.readouterr().err
