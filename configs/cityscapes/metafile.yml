# No weights or metrics: these recipes have not been trained at full scale.
Collections:
  - Name: MLT Semantic FPN
    Paper:
      Title: Mixture lightweight transformer for scene understanding
      URL: https://doi.org/10.1016/j.compeleceng.2023.108698
    README: configs/cityscapes/README.md
    Metadata:
      Training Data: Cityscapes
      Iterations: 80000
      Batch Size: 8
  - Name: MLT's baselines on Cityscapes
    README: configs/cityscapes/README.md
    Metadata:
      Training Data: Cityscapes

Models:
  - Name: fpn_mlt_4xb2-80k_cityscapes-512x1024
    In Collection: MLT Semantic FPN
    Config: configs/cityscapes/fpn_mlt_4xb2-80k_cityscapes-512x1024.py
    Metadata:
      Parameters: 19953363
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: fpn_mlt_4xb2-80k_cityscapes-512x1024-slide
    In Collection: MLT Semantic FPN
    Config: configs/cityscapes/fpn_mlt_4xb2-80k_cityscapes-512x1024-slide.py
    Metadata:
      Parameters: 19953363
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: danet_r101-d8_4xb2-80k_cityscapes-512x1024
    In Collection: MLT's baselines on Cityscapes
    Config: configs/cityscapes/danet_r101-d8_4xb2-80k_cityscapes-512x1024.py
    Metadata:
      Parameters: 68838702
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: fpn_r50_4xb2-80k_cityscapes-512x1024
    In Collection: MLT's baselines on Cityscapes
    Config: configs/cityscapes/fpn_r50_4xb2-80k_cityscapes-512x1024.py
    Metadata:
      Parameters: 28497907
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: fpn_pvt-t_4xb2-80k_cityscapes-512x1024
    In Collection: MLT's baselines on Cityscapes
    Config: configs/cityscapes/fpn_pvt-t_4xb2-80k_cityscapes-512x1024.py
    Metadata:
      Parameters: 16963987
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: fpn_mlt-mlp-no-iie_4xb2-40k_cityscapes-512x1024
    In Collection: MLT Semantic FPN
    Config: configs/cityscapes/fpn_mlt-mlp-no-iie_4xb2-40k_cityscapes-512x1024.py
    Metadata:
      Parameters: 42715859
      Iterations: 40000
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: fpn_mlt-mlp_4xb2-40k_cityscapes-512x1024
    In Collection: MLT Semantic FPN
    Config: configs/cityscapes/fpn_mlt-mlp_4xb2-40k_cityscapes-512x1024.py
    Metadata:
      Parameters: 42779859
      Iterations: 40000
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: fpn_mlt-mlp-pool8_4xb2-40k_cityscapes-512x1024
    In Collection: MLT Semantic FPN
    Config: configs/cityscapes/fpn_mlt-mlp-pool8_4xb2-40k_cityscapes-512x1024.py
    Metadata:
      Parameters: 42774739
      Iterations: 40000
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: fpn_mlt-mlp-s1222_4xb2-40k_cityscapes-512x1024
    In Collection: MLT Semantic FPN
    Config: configs/cityscapes/fpn_mlt-mlp-s1222_4xb2-40k_cityscapes-512x1024.py
    Metadata:
      Parameters: 47561427
      Iterations: 40000
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
  - Name: fpn_mlt-mlp-s1244_4xb2-40k_cityscapes-512x1024
    In Collection: MLT Semantic FPN
    Config: configs/cityscapes/fpn_mlt-mlp-s1244_4xb2-40k_cityscapes-512x1024.py
    Metadata:
      Parameters: 43608275
      Iterations: 40000
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: Cityscapes
        Metrics: null
