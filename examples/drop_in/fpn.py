# Semantic FPN on Cityscapes. Copy this file to configs/mlt/ in a checkout of mmseg.
_base_ = "../sem_fpn/fpn_r50_4xb2-80k_cityscapes-512x1024.py"
custom_imports = dict(imports=["mlt_mm"])
model = dict(
    pretrained=None,
    backbone=dict(_delete_=True, type="MLT", init_cfg=dict(type="Pretrained", checkpoint="mlt.pth")),
    neck=dict(in_channels=[128, 256, 512, 1024]),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=5e-5, weight_decay=0.01))
