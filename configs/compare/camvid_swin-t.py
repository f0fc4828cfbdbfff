_base_ = "./camvid_mlt.py"

model = dict(
    backbone=dict(_delete_=True, type="SwinTransformer"),  # mmseg's defaults are Swin-T
    neck=dict(in_channels=[96, 192, 384, 768]),
)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
