# Table 6(a): MHSA + MLP.
_base_ = "./mlt_8xb16-200e_in1k.py"

model = dict(backbone=dict(attention="mhsa", ffn="mlp"))
