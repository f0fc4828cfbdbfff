# Mask R-CNN on COCO. Copy this file to configs/mlt/ in a checkout of mmdet.
_base_ = "../mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["mlt_mm"])
model = dict(
    backbone=dict(_delete_=True, type="MLT", init_cfg=dict(type="Pretrained", checkpoint="mlt.pth")),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05))
