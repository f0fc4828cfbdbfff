"""Tiny detectors with random weights, whose scores and boxes vary enough to exercise each selection step."""

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from mlt_mm.tasks import get_task

from ..predict.common import RELEASED_CHECKPOINTS, get_test_pipeline, write_edited_checkpoint

CLASS_COUNT = 3
MEAN_COLOR = (124, 116, 104)  # no layer has a bias, so an image of this color gives logits of exactly 0
_NORM = dict(norm_cfg=dict(type="GN", num_groups=1))
_ANCHORS = dict(type="AnchorGenerator", ratios=[1.0], scales=[4], strides=[8, 16, 32, 64, 128])
_FOCAL_LOSS = dict(type="FocalLoss", use_sigmoid=True)
ONE_STAGE_HEADS = {
    "ATSS": dict(type="ATSSHead", anchor_generator=_ANCHORS, loss_cls=_FOCAL_LOSS, **_NORM),
    "RetinaNet": dict(type="RetinaHead", loss_cls=_FOCAL_LOSS),
    "FCOS": dict(type="FCOSHead", strides=_ANCHORS["strides"], norm_on_bbox=True, **_NORM),
    "GFL": dict(type="GFLHead", anchor_generator=_ANCHORS, **_NORM),
}


def write_detector(name, **overrides):
    """Write a checkpoint of the detector type `name`, with `overrides` merged into its model config."""

    def edit(config, state):
        model = config["model"]
        model["data_preprocessor"]["mean"] = list(MEAN_COLOR)
        if name in ONE_STAGE_HEADS:
            _convert_to_one_stage(model, name)
        else:
            _configure_two_stage(model, name)
        config["model"] = Config._merge_a_into_b(overrides, {**model, "type": name})
        get_test_pipeline(config)[1].update(scale=(120, 72))
        state.clear()
        state.update(_generate_weights(config))

    return write_edited_checkpoint(RELEASED_CHECKPOINTS["instance_segmentation"], edit)[1]


def _convert_to_one_stage(model, name):
    del model["rpn_head"], model["roi_head"]
    model["neck"].update(start_level=1, add_extra_convs="on_output")
    sizes = dict(num_classes=CLASS_COUNT, in_channels=8, feat_channels=8, stacked_convs=1)
    nms = dict(type="nms", iou_threshold=0.4)
    model.update(
        bbox_head={**ONE_STAGE_HEADS[name], **sizes},
        train_cfg=None,
        test_cfg=dict(nms_pre=40, min_bbox_size=0, score_thr=0.05, nms=nms, max_per_img=30),
    )


def _configure_two_stage(model, name):
    roi_head = model["roi_head"]
    for part in ("bbox", "mask"):
        roi_head[f"{part}_head"]["num_classes"] = CLASS_COUNT
        roi_head[f"{part}_roi_extractor"]["finest_scale"] = 10  # so that small images use every level
    if name == "FasterRCNN":
        del roi_head["mask_head"], roi_head["mask_roi_extractor"]
    model["test_cfg"]["rcnn"]["max_per_img"] = 12


def _generate_weights(config):
    get_task(config)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(Config(config).model)
    for name, parameter in model.named_parameters():
        if not name.startswith("backbone") and parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter, nonlinearity="linear")
        elif name.endswith("bias"):
            torch.nn.init.zeros_(parameter)
    return model.state_dict()
