# An ImageNet classifier. Copy this file to configs/mlt/ in a checkout of mmpretrain.
_base_ = "../swin_transformer/swin-tiny_16xb64_in1k.py"
custom_imports = dict(imports=["mlt_mm"])
model = dict(
    backbone=dict(_delete_=True, type="MLT"),
    neck=dict(_delete_=True, type="MLTClsNeck", in_channels=1024),
    head=dict(in_channels=1024),
)
