_base_ = "./imagenette_mlt.py"

model = dict(
    backbone=dict(_delete_=True, type="ResNet", depth=18),
    neck=dict(_delete_=True, type="GlobalAveragePooling"),
    head=dict(in_channels=512),
)
optim_wrapper = dict(optimizer=dict(lr=3e-3))
