# The same training, with sliding-window inference at the training crop size. MLT pools to a fixed number of
# regions, so on a whole 1024×2048 image each region is twice as wide and high as in training.
_base_ = "./fpn_mlt_4xb2-80k_cityscapes-512x1024.py"

model = dict(test_cfg=dict(mode="slide", crop_size=(512, 1024), stride=(341, 683)))
