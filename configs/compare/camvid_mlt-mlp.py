_base_ = "./camvid_mlt.py"

model = dict(backbone=dict(ffn="mlp"))
optim_wrapper = dict(optimizer=dict(lr=3e-4))
