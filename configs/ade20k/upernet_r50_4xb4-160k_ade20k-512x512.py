_base_ = "mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py"
custom_imports = dict(imports=["mlt_mm"])

total_batch = dict(size=16, gpus=4)
