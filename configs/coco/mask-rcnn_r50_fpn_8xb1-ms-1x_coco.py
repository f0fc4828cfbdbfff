# Section 4.2 changes only the backbone.
_base_ = "./mask-rcnn_mlt_fpn_8xb1-ms-1x_coco.py"

_weights = dict(type="Pretrained", checkpoint="torchvision://resnet50")
model = dict(
    backbone=dict(_delete_=True, type="ResNet", depth=50, frozen_stages=1, init_cfg=_weights),
    neck=dict(in_channels=[256, 512, 1024, 2048]),
)
