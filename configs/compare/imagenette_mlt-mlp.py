_base_ = "./imagenette_mlt.py"

model = dict(backbone=dict(ffn="mlp"))
optim_wrapper = dict(optimizer=dict(lr=1e-4))
