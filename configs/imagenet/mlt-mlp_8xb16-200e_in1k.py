# Table 6(a): SHSA + MLP.
_base_ = "./mlt_8xb16-200e_in1k.py"

model = dict(backbone=dict(ffn="mlp"))
