_base_ = "mmseg::sem_fpn/fpn_r50_4xb2-80k_cityscapes-512x1024.py"
custom_imports = dict(imports=["mlt_mm"])

total_batch = dict(size=8, gpus=4)
