"""`publish --hub`: the directory, its model card, and loading it in timm."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mmengine.registry import MODELS, DefaultScope

import mlt_mm.timm
from mlt_mm.apis import model_card
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.checkpoint.stored_config import format_config, read_stored_config
from mlt_mm.cli.publish import main
from mlt_mm.distill.teacher import Teacher
from mlt_mm.trained import load_trained
from mlt_mm.utils.errors import UsageError

from ..helpers import ROOT, TINY, read_logged_values, run_train, write_config
from ..mock_hub import serve_mock_hub  # noqa: F401  (the `hub` fixture)
from ..released.runs import CLASSES, RUNS

CLASSIFIER = RUNS["classification"].checkpoint
RELEASED_CHECKPOINT = ROOT / "tests/released/format_1.pth"
IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def run_publish(checkpoint, *flags, directory="published"):
    main([str(checkpoint), directory, "--hub", "--overwrite", *map(str, flags)])
    return ModelCard.load(Path(directory, "README.md"))


def get_scores(card):
    return {result.metric_type: result.metric_value for result in card.data.eval_results or ()}


def write_classifier(**backbone_settings):
    """Save the released classifier's config with `backbone_settings` and random weights. Return the model."""
    checkpoint = read_checkpoint(CLASSIFIER)
    config = read_stored_config(checkpoint, "")
    if "arch" in backbone_settings:
        config["model"]["backbone"] = dict(type="MLT")
        width = mlt_mm.nn.stage_specs(backbone_settings["arch"])[-1].width
        config["model"]["neck"]["in_channels"] = config["model"]["head"]["in_channels"] = width
    config["model"]["backbone"].update(backbone_settings)
    meta = dict(cfg=format_config(config), dataset_meta=checkpoint["meta"]["dataset_meta"])
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        model = MODELS.build(config["model"]).eval()
    torch.save(dict(state_dict=model.state_dict(), meta=meta), "classifier.pth")
    return model


def edit_timm_config(section, **entries):
    config = json.loads(Path("published/config.json").read_text())
    config[section].update(entries)
    Path("published/config.json").write_text(json.dumps(config))


def test_card_has_metadata_recipe_and_recorded_scores(capsys):
    card = run_publish(CLASSIFIER, "--repository", "owner/model", "--license", "mit")
    assert "hf upload owner/model published ." in capsys.readouterr().out
    files = sorted(file.name for file in Path("published").iterdir())
    assert files == ["README.md", "config.json", "config.py", "model.safetensors"]
    assert (card.data.license, card.data.pipeline_tag) == ("mit", "image-classification")
    assert get_scores(card) == {"accuracy/top1": 33.3333}
    for expected in (
        "mlt-mm predict hf-hub:owner/model",
        "| Epochs | 1 of 2 |",
        "| Total batch size | 4 |",
        "| Initial backbone weights | random |",
        "lr=0.0003",
        "Mixture Lightweight Transformer",
        "| Test images | short side resized to ",
        '0: "slate"\n1: "amber"\n2: "moss"',
        hashlib.sha256(Path("published/model.safetensors").read_bytes()).hexdigest(),
    ):
        assert expected in card.text
    assert run_publish(CLASSIFIER).data.license is None


def test_backbone_card_has_no_class_names_and_no_undefined_scores():
    card = run_publish(RUNS["instance_segmentation"].checkpoint, "--backbone")
    assert (card.data.pipeline_tag, get_scores(card)) == ("image-feature-extraction", {})
    assert "| coco/segm_mAP | 0.0 |" in card.text and "mAP_l" not in card.text  # it is -1
    assert not any(b"slate" in file.read_bytes() for file in Path("published").iterdir())


@pytest.mark.slow
def test_card_has_only_scores_of_published_weights(data):
    """Without `save_best`, a checkpoint holds the scores of the previous validation."""
    hooks = dict(checkpoint=dict(interval=1, max_keep_ckpts=-1))
    evaluator = dict(_delete_=True, type="SingleLabelMetric", items=["f1-score"])
    config = write_config(
        TINY, custom_hooks=[dict(type="EMAHook")], default_hooks=hooks, val_evaluator=evaluator
    )
    options = ["--cfg-options", "train_cfg.val_interval=2", "train_cfg.max_epochs=4"]
    run_train(config, "--data-root", data["imagenet"], "--work-dir", "private", *options)
    metric = "single-label/f1-score"
    log = next(Path("private").glob("*/vis_data/scalars.json"))
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    # Distinct scores identify the epoch.
    entries = [{**entry, metric: entry["step"] + 0.5} if metric in entry else entry for entry in entries]
    log.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    assert read_logged_values(Path("private"), metric) == [2.5, 4.5]

    assert get_scores(run_publish("private/epoch_2.pth")) == {metric: 2.5}
    assert get_scores(run_publish("private")) == {metric: 4.5}
    for path in (data["imagenet"].parent, Path.cwd(), "private"):
        assert not any(str(path).encode() in file.read_bytes() for file in Path("published").iterdir())
    shutil.copy("private/epoch_4.pth", "without_log.pth")
    for arguments in (["private/epoch_3.pth"], ["private", "--weights", "raw"], ["without_log.pth"]):
        card = run_publish(*arguments)
        assert get_scores(card) == {} and "recorded no validation score" in card.text


def test_card_omits_scores_of_subset_and_recipe_of_other_config():
    checkpoint = read_checkpoint(CLASSIFIER)
    config = read_stored_config(checkpoint, "")
    config["val_dataloader"]["dataset"]["indices"] = 2
    checkpoint["meta"]["cfg"] = format_config(config)
    torch.save(checkpoint, "subset.pth")
    assert get_scores(run_publish("subset.pth")) == {}

    torch.save(read_checkpoint(ROOT / "tests/released/format_0.pth")["state_dict"], "bare.pth")
    assert "## Training" not in run_publish("bare.pth", "--config", TINY).text


FRAGMENTS = ["\n", "\r", "```", "---", "|", "<b>", "</details>", "[a](b)", "# ", "*", "_", "\\", "a", " "]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join))
def test_user_text_does_not_change_card_structure(text):
    def render(name):
        config = dict(default_scope="mmpretrain", model=dict(type=f"M{name}", backbone=dict(type="MLT")))
        card = model_card.ModelCard(config, {}, {}, False, [name], {f"m{name}": 1.0}, False, "0", None, None)
        return ModelCard(card.render())

    def list_tokens(card):
        tokens = MarkdownIt().enable("table").parse(card.text)
        return [part.type for token in tokens for part in (token, *(token.children or ()))]

    card = render(text)
    assert list_tokens(card) == list_tokens(render("plain"))
    assert get_scores(card) == {f"m{text}": 1.0}
    assert json.loads(card.text.split("\n0: ")[1].splitlines()[0]) == text


def test_publish_hub_rejects_invalid_input():
    run_publish(CLASSIFIER)
    Path("work").mkdir()
    Path("work/last_checkpoint").touch()
    for arguments, message in [
        ([CLASSIFIER, "published", "--hub"], "already exists"),
        (["published", "published", "--hub", "--overwrite"], "is an input"),
        ([CLASSIFIER, "work", "--hub"], "is a work directory"),
        ([CLASSIFIER, "new", "--hub", "--repository", "a/b; ls"], "OWNER/NAME"),
        ([CLASSIFIER, "new", "--hub", "--license", "My License"], "such as apache-2.0"),
        ([CLASSIFIER, "new", "--license", "mit"], "Add --hub"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(list(map(str, arguments)))
    assert not Path("new").exists()


def test_subclass_keeps_its_settings_in_card_and_timm():
    backbone = dict(type="MyMLT", act_cfg=dict(type="ReLU"))
    card = run_publish(RELEASED_CHECKPOINT, "--config", write_config(TINY, model=dict(backbone=backbone)))
    assert "'ReLU'" in card.text
    weights = dict(file="published/model.safetensors")
    with pytest.warns(UserWarning, match="backbone 'MyMLT', and timm builds a plain MLT"):
        model = timm.create_model("mlt", pretrained=True, pretrained_cfg_overlay=weights)
    assert any(isinstance(module, torch.nn.ReLU) for module in model.backbone.stages[3].blocks.modules())


def test_overwrite_with_other_backbone_removes_timm_config():
    run_publish(CLASSIFIER)
    card = run_publish(CLASSIFIER, "--config", write_config(TINY, model=dict(backbone=dict(type="MyMLT"))))
    assert not Path("published/config.json").exists()
    assert "timm" not in card.text and "--config FILE" in card.text


@pytest.mark.parametrize(
    "settings",
    [
        dict(attention="mhsa", compression_ratios=(2, 2, 4, 4), norm_cfg=dict(type="GN", num_groups=2)),
        dict(
            ffn=["cim", "mlp"] * 2, mlp_ratio=(1, 2, 3, 4), act_cfg=dict(type="LeakyReLU", negative_slope=0.3)
        ),
        *(pytest.param(dict(arch=arch), marks=pytest.mark.slow) for arch in ("tiny", "small", "large")),
    ],
)
def test_published_classifier_has_same_logits_in_timm(hub, settings):
    expected = write_classifier(**settings)(IMAGES)
    run_publish("classifier.pth")
    hub.push("owner/model", "published")
    model = timm.create_model("hf-hub:owner/model", pretrained=True).eval()
    # Without `pretrained`, config.json alone must define the network.
    rebuilt = timm.create_model("local-dir:published").eval()
    rebuilt.load_state_dict(model.state_dict())
    for other in (model, rebuilt, load_trained("hf-hub:owner/model", device="cpu").model):
        torch.testing.assert_close(other(IMAGES), expected, rtol=1e-4, atol=1e-5)
    assert tuple(model.pretrained_cfg["label_names"]) == CLASSES
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, 32, 32)
    architecture = f"mlt_{settings['arch']}" if "arch" in settings else "mlt"
    assert model.pretrained_cfg["architecture"] == architecture
    assert sorted(hub.list_downloads()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("flags", [[], ["--backbone"]])
def test_published_segmentor_is_feature_extractor_in_timm(flags):
    checkpoint = RUNS["semantic_segmentation"].checkpoint
    run_publish(checkpoint, *flags)
    encoder = timm.create_model("local-dir:published", pretrained=True, features_only=True).eval()
    expected = load_trained(checkpoint, device="cpu").model.backbone(IMAGES)
    torch.testing.assert_close(encoder(IMAGES), list(expected), rtol=1e-4, atol=1e-5)
    assert timm.create_model("local-dir:published", pretrained=True, num_classes=5)(IMAGES).shape == (2, 5)


def test_published_classifier_is_teacher(hub):
    run_publish(CLASSIFIER)
    hub.push("owner/model", "published")
    model = load_trained(CLASSIFIER, device="cpu").model
    teacher = Teacher("hf-hub:owner/model", with_head=True)
    torch.testing.assert_close(teacher.module(IMAGES), model(IMAGES), rtol=1e-4, atol=1e-5)
    levels = Teacher("published").select_levels([4, 8, 16, 32])
    assert [(level.channels, level.stride) for level in levels] == [(8, 4), (8, 8), (16, 16), (16, 32)]


def test_timm_needs_class_of_custom_module():
    expected = write_classifier(ffn=dict(type="torch.nn.Identity"))(IMAGES)
    assert "custom modules" in run_publish("classifier.pth").text
    with pytest.raises(UsageError, match=r"custom module .*Identity.* as `ffn`"):
        timm.create_model("local-dir:published", pretrained=True)
    model = timm.create_model("local-dir:published", pretrained=True, ffn=torch.nn.Identity).eval()
    torch.testing.assert_close(model(IMAGES), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("model_args", "message"),
    [
        (dict(attention=dict(type="builtins.print")), "custom module"),
        (dict(act_cfg=dict(type="Linear")), "custom module"),
        (dict(norm_cfg=dict(type="builtins.print")), "custom module"),
        (dict(feature_cls="fx", features_only=True), "'feature_cls', which is not an argument"),
    ],
)
def test_timm_rejects_components_in_config_json(model_args, message):
    run_publish(CLASSIFIER)
    edit_timm_config("model_args", **model_args)
    with pytest.raises(UsageError, match=message):
        timm.create_model("local-dir:published")


def test_config_json_cannot_select_device_file_or_skipped_tensors(hub):
    run_publish(CLASSIFIER)
    shutil.copy(CLASSIFIER, "published/other.pth")
    edit_timm_config("model_args", device="meta", backend="triton")
    layer = "backbone.stages.1.position.conv"
    edit_timm_config("pretrained_cfg", hf_hub_filename="other.pth", classifier=["head.fc", layer])
    hub.push("owner/model", "published")
    model = timm.create_model("hf-hub:owner/model", pretrained=True, num_classes=7, cache_dir="cache")
    assert torch.equal(
        model.get_submodule(layer).weight, read_checkpoint(CLASSIFIER)["state_dict"][f"{layer}.weight"]
    )
    assert sorted(hub.list_downloads()) == ["config.json", "model.safetensors"]
    assert len(list(Path("cache").glob("*/snapshots/*/model.safetensors"))) == 1


def test_timm_rejects_damaged_weights():
    run_publish(CLASSIFIER)
    file = Path("published/model.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UsageError, match="damaged"):
        timm.create_model("local-dir:published", pretrained=True)
