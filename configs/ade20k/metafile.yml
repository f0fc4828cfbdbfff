# No weights or metrics: these recipes have not been trained at full scale.
Collections:
  - Name: MLT UperNet
    Paper:
      Title: Mixture lightweight transformer for scene understanding
      URL: https://doi.org/10.1016/j.compeleceng.2023.108698
    README: configs/ade20k/README.md
    Metadata:
      Training Data: ADE20K
      Iterations: 160000
      Batch Size: 16
  - Name: MLT's baselines on ADE20K
    README: configs/ade20k/README.md
    Metadata:
      Training Data: ADE20K

Models:
  - Name: upernet_mlt_8xb2-160k_ade20k-512x512
    In Collection: MLT UperNet
    Config: configs/ade20k/upernet_mlt_8xb2-160k_ade20k-512x512.py
    Metadata:
      Parameters: 47497964
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: ADE20K
        Metrics: null
  - Name: upernet_r101_4xb4-160k_ade20k-512x512
    In Collection: MLT's baselines on ADE20K
    Config: configs/ade20k/upernet_r101_4xb4-160k_ade20k-512x512.py
    Metadata:
      Parameters: 85508236
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: ADE20K
        Metrics: null
  - Name: upernet_r50_4xb4-160k_ade20k-512x512
    In Collection: MLT's baselines on ADE20K
    Config: configs/ade20k/upernet_r50_4xb4-160k_ade20k-512x512.py
    Metadata:
      Parameters: 66516108
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: ADE20K
        Metrics: null
  - Name: upernet_deit-s_8xb2-160k_ade20k-512x512
    In Collection: MLT's baselines on ADE20K
    Config: configs/ade20k/upernet_deit-s_8xb2-160k_ade20k-512x512.py
    Metadata:
      Parameters: 52093868
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: ADE20K
        Metrics: null
  - Name: upernet_swin-t_8xb2-160k_ade20k-512x512
    In Collection: MLT's baselines on ADE20K
    Config: configs/ade20k/upernet_swin-t_8xb2-160k_ade20k-512x512.py
    Metadata:
      Parameters: 59941862
    Weights: null
    Results:
      - Task: Semantic Segmentation
        Dataset: ADE20K
        Metrics: null
