_base_ = "./camvid_mlt.py"

model = dict(
    backbone=dict(_delete_=True, type="ResNet", depth=18, norm_cfg=dict(type="SyncBN")),
    neck=dict(in_channels=[64, 128, 256, 512]),
)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
