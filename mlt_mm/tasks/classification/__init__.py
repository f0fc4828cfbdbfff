"""Image classification with MMPreTrain."""

SCOPE = "mmpretrain"
