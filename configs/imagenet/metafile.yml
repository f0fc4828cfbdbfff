# No weights or metrics: these recipes have not been trained at full scale.
Collections:
  - Name: MLT
    Paper:
      Title: Mixture lightweight transformer for scene understanding
      URL: https://doi.org/10.1016/j.compeleceng.2023.108698
    README: configs/imagenet/README.md
    Metadata:
      Training Data: ImageNet-1k
      Epochs: 200
      Batch Size: 128
  - Name: MLT's baselines on ImageNet-1k
    README: configs/imagenet/README.md
    Metadata:
      Training Data: ImageNet-1k

Models:
  - Name: mlt_8xb16-200e_in1k
    In Collection: MLT
    Config: configs/imagenet/mlt_8xb16-200e_in1k.py
    Metadata:
      Parameters: 13990312
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: resnet18_8xb32-100e_in1k
    In Collection: MLT's baselines on ImageNet-1k
    Config: configs/imagenet/resnet18_8xb32-100e_in1k.py
    Metadata:
      Parameters: 11689512
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: resnet50_8xb256-300e_in1k
    In Collection: MLT's baselines on ImageNet-1k
    Config: configs/imagenet/resnet50_8xb256-300e_in1k.py
    Metadata:
      Parameters: 25557032
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: deit-tiny_4xb256-300e_in1k
    In Collection: MLT's baselines on ImageNet-1k
    Config: configs/imagenet/deit-tiny_4xb256-300e_in1k.py
    Metadata:
      Parameters: 5717416
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: deit-small_4xb256-300e_in1k
    In Collection: MLT's baselines on ImageNet-1k
    Config: configs/imagenet/deit-small_4xb256-300e_in1k.py
    Metadata:
      Parameters: 22050664
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: pvt-tiny_16xb64-300e_in1k
    In Collection: MLT's baselines on ImageNet-1k
    Config: configs/imagenet/pvt-tiny_16xb64-300e_in1k.py
    Metadata:
      Parameters: 13228264
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: tnt-small_16xb64-300e_in1k
    In Collection: MLT's baselines on ImageNet-1k
    Config: configs/imagenet/tnt-small_16xb64-300e_in1k.py
    Metadata:
      Parameters: 23755336
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: swin-tiny_16xb64-300e_in1k
    In Collection: MLT's baselines on ImageNet-1k
    Config: configs/imagenet/swin-tiny_16xb64-300e_in1k.py
    Metadata:
      Parameters: 28288354
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: t2t-vit-t-12_8xb64-310e_in1k
    In Collection: MLT's baselines on ImageNet-1k
    Config: configs/imagenet/t2t-vit-t-12_8xb64-310e_in1k.py
    Metadata:
      Parameters: 6886990
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: mlt-mhsa-mlp_8xb16-200e_in1k
    In Collection: MLT
    Config: configs/imagenet/mlt-mhsa-mlp_8xb16-200e_in1k.py
    Metadata:
      Parameters: 49999528
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: mlt-mlp_8xb16-200e_in1k
    In Collection: MLT
    Config: configs/imagenet/mlt-mlp_8xb16-200e_in1k.py
    Metadata:
      Parameters: 36816808
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
  - Name: mlt_8xb128-300e_in1k
    In Collection: MLT
    Config: configs/imagenet/mlt_8xb128-300e_in1k.py
    Metadata:
      Parameters: 13990312
      Epochs: 300
      Batch Size: 1024
    Weights: null
    Results:
      - Task: Image Classification
        Dataset: ImageNet-1k
        Metrics: null
