_base_ = "mmseg::danet/danet_r101-d8_4xb2-80k_cityscapes-512x1024.py"
custom_imports = dict(imports=["mlt_mm"])

total_batch = dict(size=8, gpus=4)
