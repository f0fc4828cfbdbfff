# UperNet on ADE20K. Copy this file to configs/mlt/ in a checkout of mmseg.
_base_ = "../upernet/upernet_r50_4xb4-80k_ade20k-512x512.py"
custom_imports = dict(imports=["mlt_mm"])
model = dict(
    pretrained=None,
    backbone=dict(_delete_=True, type="MLT", init_cfg=dict(type="Pretrained", checkpoint="mlt.pth")),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=5e-5, weight_decay=0.01))
