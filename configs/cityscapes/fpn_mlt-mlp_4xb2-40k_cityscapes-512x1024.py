# The baseline of Tables 6(b) and 7: SHSA + MLP, for 40k iterations from random weights.
_base_ = "./fpn_mlt_4xb2-80k_cityscapes-512x1024.py"

model = dict(backbone=dict(ffn="mlp"))
train_cfg = dict(max_iters=40000, val_interval=4000)
default_hooks = dict(checkpoint=dict(interval=4000), pretrained=dict(from_scratch=True))
