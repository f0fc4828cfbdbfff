_base_ = "./imagenette_mlt.py"

model = dict(
    backbone=dict(_delete_=True, type="SwinTransformer", arch="tiny", img_size=64, pad_small_map=True),
    neck=dict(_delete_=True, type="GlobalAveragePooling"),
    head=dict(in_channels=768),
)
optim_wrapper = dict(optimizer=dict(lr=1e-4))
