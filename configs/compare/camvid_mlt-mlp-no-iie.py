_base_ = "./camvid_mlt.py"

model = dict(backbone=dict(ffn="mlp", iie=False))
optim_wrapper = dict(optimizer=dict(lr=3e-4))
