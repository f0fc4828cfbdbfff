import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from mlt_mm.distill import teacher as teacher_module
from mlt_mm.distill.teacher import Teacher
from mlt_mm.utils.errors import UsageError

from ..probes import append_record, read_records
from .teachers import generate_sinusoid, normalize_images, save_timm_teacher, save_transformers_teacher

STRIDES = (4, 8, 16, 32)


def extract_features(teacher, images):
    return teacher.extract_features(images, teacher.select_levels(STRIDES))


def test_cnn_teacher_returns_feature_map_per_stride():
    model, images = save_timm_teacher("cnn"), torch.rand(2, 3, 64, 96)
    x, expected = model.maxpool(model.act1(model.bn1(model.conv1(normalize_images(images))))), []
    for layer in (model.layer1, model.layer2, model.layer3, model.layer4):
        expected.append(x := layer(x))
    feature_maps = extract_features(Teacher("teacher"), images)
    torch.testing.assert_close(feature_maps, expected)
    assert not any(feature_map.requires_grad for feature_map in feature_maps)


def test_vit_teacher_returns_patches_at_stride_16():
    state, images = save_timm_teacher("vit").state_dict(), torch.rand(2, 3, 64, 96)
    teacher = Teacher("teacher")
    assert [level.layer_index for level in teacher.select_levels(STRIDES)] == [0, 1, 3, 3]
    assert teacher.module.reg_token.equal(state["reg_token"])
    resized = F.interpolate(images, (4 * 14, 6 * 14), mode="bicubic", antialias=True)
    patches = teacher.module.forward_features(normalize_images(resized))[:, 5:]
    torch.testing.assert_close(
        extract_features(teacher, images)[-1], patches.transpose(1, 2).view(2, 12, 4, 6)
    )


def test_fixed_size_teacher_gets_resized_input():
    save_timm_teacher("swin")
    shapes = [
        tuple(feature_map.shape[1:])
        for feature_map in extract_features(Teacher("teacher"), torch.rand(1, 3, 64, 96))
    ]
    assert shapes == [(6, 56, 56), (12, 28, 28), (24, 14, 14), (48, 7, 7)]


# From transformers 5.27's AutoModel, on the same files and input: part of the last patch's output.
@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("dinov2", [0.73142, -0.97248, -0.66462, 2.31781]),
        ("dinov2_with_registers", [-0.75839, -0.33108, -0.31034, 0.75587]),
        ("vit", [0.13756, 1.78286, 0.40078, 0.43331]),
    ],
)
def test_transformers_teacher_matches_reference_outputs(model_type, expected, monkeypatch):
    save_transformers_teacher(model_type, "owner--name@v1")
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda name, file, revision: f"{name.replace('/', '--')}@{revision}/{file}",
    )
    teacher = Teacher("owner/name@v1")
    output = teacher.module.forward_features(generate_sinusoid((1, 3, 28, 42)) * 100)
    assert output[0, -1, :4].tolist() == pytest.approx(expected, abs=1e-4)
    images = torch.rand(1, 3, 32, 32)
    assert extract_features(teacher, images)[0].shape == (1, 8, 2, 2)
    torch.testing.assert_close(teacher._preprocess(images, (32, 32)), normalize_images(images))


def test_weights_file_loads_with_any_classifier_and_keeps_fingerprint():
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save({"state_dict": state}, "tuned.pth")
    save_file({key: value for key, value in state.items() if key[:3] != "fc."}, "headless.safetensors")
    tuned, headless = Teacher("test_resnet", "tuned.pth"), Teacher("test_resnet", "headless.safetensors")
    assert tuned.module.conv1[0].weight.equal(state["conv1.0.weight"])
    assert tuned.identity["sha256"] == headless.identity["sha256"]
    with pytest.raises(UsageError, match=r"2 missing, such as fc\.weight"):
        Teacher("test_resnet", "headless.safetensors", with_head=True)
    with pytest.raises(UsageError, match=r"--teacher-weights tuned\.pth"):
        Teacher("tuned.pth")
    assert Teacher("test_resnet", "tuned.pth", with_head=True).module.fc.weight.equal(state["fc.weight"])


def test_weights_file_next_to_config_needs_no_architecture():
    save_timm_teacher("cnn")
    other = save_timm_teacher("cnn", "other")
    Path("other/model.safetensors").rename("teacher/later.safetensors")
    assert Teacher("teacher/later.safetensors").module.conv1.weight.equal(other.conv1.weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {f"encoder.{key}": value for key, value in state.items()}, "missing"),
        (lambda state: {key: value for key, value in state.items() if key != "bn1.bias"}, "1 missing"),
        (lambda state: state | {"layer4.1.conv1.weight": torch.zeros(1)}, "1 unexpected"),
        (lambda state: state | {"conv1.weight": torch.zeros(1)}, "size mismatch"),
    ],
)
def test_teacher_rejects_mismatched_state_dict(change, message):
    save_timm_teacher("cnn")
    save_file(change(load_file("teacher/model.safetensors")), "teacher/changed.safetensors")
    Path("teacher/changed.safetensors").replace("teacher/model.safetensors")
    with pytest.raises(UsageError, match=message):
        Teacher("teacher")


def test_ranks_load_after_rank_zero_and_reject_different_teachers(monkeypatch):
    load = teacher_module.load_network

    def load_slowly(*args):
        append_record("events", f"start {torch.distributed.get_rank()}")
        time.sleep(0.2)
        append_record("events", "end")
        return load(*args)

    def run(rank):
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
        Teacher("0")
        with pytest.raises(UsageError, match="differs between the nodes"):
            Teacher(str(rank))

    monkeypatch.setattr(teacher_module, "load_network", load_slowly)
    for rank in "01":
        save_timm_teacher("cnn", rank)
    # Forked, as two new interpreters would spend ten times as long on imports.
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=[i], daemon=True) for i in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0, 0]
    assert read_records("events") == ["start 0", "end", "start 1", "end"] * 2


class UnsafePickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_teacher_loading_executes_no_code():
    save_timm_teacher("cnn")
    Path("teacher/model.safetensors").unlink()
    torch.save({"weight": UnsafePickle()}, "teacher/pytorch_model.bin")
    with pytest.raises(UsageError, match="could run code"):
        Teacher("teacher")
    Path("teacher/code.py").write_text("import os; os.mkdir('ran')")
    Path("teacher/config.json").write_text(
        json.dumps(dict(model_type="own", auto_map={"AutoModel": "code.M"}))
    )
    with pytest.raises(UsageError, match=r"'own'.*huggingface\.co/timm"):
        Teacher("teacher")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("owner/name", "hf download OWNER/NAME --local-dir"),
        ("test_resnet.r160_in1k", "hf download OWNER/NAME --local-dir"),
        ("test_resnet.no_such_tag", "Invalid pretrained tag"),
        ("resnet5o", "has no model resnet5o"),
    ],
)
def test_unavailable_teacher_error_gives_remedy(name, remedy, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UsageError, match=remedy):
        Teacher(name)


def test_missing_timm_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UsageError, match=r"mlt-mm\[timm\]"):
        Teacher("resnet50")
