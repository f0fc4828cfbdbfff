# The values reported by Zhou et al. 2023, doi:10.1016/j.compeleceng.2023.108698. We measured none of them.
# `params` is in millions, `flops` in billions and scores in percent. Values that the paper omits are absent.
#
# config:  the name of a shipped config. A row without one has a `reason`.
# weights: the pretrained weights of a downstream row: an ImageNet config name, `published` (the file that its
#          config specifies) or `scratch`.
# note:    how the config differs from the paper.

tables:
  "3":
    title: Classification on ImageNet-1K
    dataset: imagenet
    input: [224, 224]
    scores: [top1, top5]
    rows:
      - label: ResNet-18
        quoted: {params: 11.7, flops: 1.8, top1: 69.7, top5: 89.1}
        config: resnet18_8xb32-100e_in1k
      - label: ResNet-50
        quoted: {params: 25.6, flops: 4.1, top1: 79.0, top5: 94.4}
        config: resnet50_8xb256-300e_in1k
      - label: DeiT-Tiny/16
        quoted: {params: 5.7, flops: 1.3, top1: 72.2}
        config: deit-tiny_4xb256-300e_in1k
      - label: DeiT-Small/16
        quoted: {params: 22.1, flops: 4.6, top1: 79.8, top5: 94.9}
        config: deit-small_4xb256-300e_in1k
      - label: PVT-Tiny
        quoted: {params: 13.2, flops: 1.9, top1: 75.1, top5: 92.4}
        config: pvt-tiny_16xb64-300e_in1k
        note: mmdet's PVT has no class token, so our config averages the last feature map
      - label: TNT-S
        quoted: {params: 23.8, flops: 5.2, top1: 81.3}
        config: tnt-small_16xb64-300e_in1k
      - label: Swin-Tiny
        quoted: {params: 28.29, flops: 4.5, top1: 81.3, top5: 95.5}
        config: swin-tiny_16xb64-300e_in1k
      - label: ResT-Lite
        quoted: {params: 10.49, flops: 1.4, top1: 77.2, top5: 93.7}
        reason: no toolbox implements ResT
      - label: ViL-Tiny-RPB
        quoted: {params: 6.7, flops: 1.3, top1: 76.7}
        reason: no toolbox implements ViL
      - label: T2T-ViT-12
        quoted: {params: 6.9, top1: 76.5}
        config: t2t-vit-t-12_8xb64-310e_in1k
        note: mmpretrain has no Performer, so our config uses full attention in the tokens-to-token module
      - label: MLT
        quoted: {params: 14.11, flops: 2.9, top1: 79.3, top5: 95.0}
        config: &mlt mlt_8xb16-200e_in1k

  "4":
    title: Mask R-CNN on COCO val2017
    dataset: coco
    input: [800, 1280]
    scores: [box, box50, box75, mask, mask50, mask75]
    rows:
      - label: R-18
        quoted: {params: 31.2, box: 34.0, box50: 54.0, box75: 36.7, mask: 31.2, mask50: 51.0, mask75: 32.7}
        config: mask-rcnn_r18_fpn_8xb1-ms-1x_coco
        weights: published
      - label: R-50
        quoted: {params: 44.2, box: 38.0, box50: 58.6, box75: 41.4, mask: 34.4, mask50: 55.1, mask75: 36.7}
        config: mask-rcnn_r50_fpn_8xb1-ms-1x_coco
        weights: published
      - label: PVT-T
        quoted: {params: 32.9, box: 36.7, box50: 59.2, box75: 39.3, mask: 35.1, mask50: 56.7, mask75: 37.3}
        config: mask-rcnn_pvt-t_fpn_8xb1-ms-1x_coco
        weights: published
      - label: ResT-S
        quoted: {params: 33.3, box: 39.6, box50: 62.9, box75: 42.3, mask: 37.2, mask50: 59.8, mask75: 39.7}
        reason: no toolbox implements ResT
      - label: Swin-T
        quoted: {params: 47.8, box: 42.7, box50: 65.2, box75: 46.8, mask: 39.3, mask50: 62.2, mask75: 42.2}
        config: mask-rcnn_swin-t_fpn_8xb1-ms-1x_coco
        weights: published
      - label: MLT
        quoted: {params: 33.5, box: 42.3, box50: 64.0, box75: 45.7, mask: 38.6, mask50: 60.7, mask75: 40.7}
        config: mask-rcnn_mlt_fpn_8xb1-ms-1x_coco
        weights: *mlt

  # The paper prints these two side by side, as one Table 5.
  5a:
    title: UperNet on ADE20K val
    dataset: ade20k
    input: [512, 512]
    scores: [miou]
    rows:
      - label: ResNet-101
        quoted: {params: 86.0, miou: 44.9}
        config: upernet_r101_4xb4-160k_ade20k-512x512
        weights: published
        note: &in21k the paper lists ImageNet-21K pretraining, but our config uses the toolbox's ImageNet-1K weights
      - label: ResNet-50
        quoted: {params: 66.5, miou: 40.7}
        config: upernet_r50_4xb4-160k_ade20k-512x512
        weights: published
        note: *in21k
      - label: DeiT-S
        quoted: {params: 52.0, miou: 44.0}
        config: upernet_deit-s_8xb2-160k_ade20k-512x512
        weights: published
        note: *in21k
      - label: Swin-T
        quoted: {params: 60.0, miou: 46.1}
        config: upernet_swin-t_8xb2-160k_ade20k-512x512
        weights: published
      - label: MLT
        quoted: {params: 47.6, miou: 44.3}
        config: upernet_mlt_8xb2-160k_ade20k-512x512
        weights: *mlt

  5b:
    title: Semantic FPN and DANet on Cityscapes val
    dataset: cityscapes
    input: [512, 1024]
    scores: [miou]
    rows:
      - label: ResNet-101 (DANet)
        quoted: {params: 69.0, miou: 77.6}
        config: danet_r101-d8_4xb2-80k_cityscapes-512x1024
        weights: published
        note: *in21k
      - label: ResNet-50
        quoted: {params: 25.8, miou: 74.5}
        config: fpn_r50_4xb2-80k_cityscapes-512x1024
        weights: published
      - label: PVT-Tiny
        quoted: {params: 17.0, miou: 71.7}
        config: fpn_pvt-t_4xb2-80k_cityscapes-512x1024
        weights: published
      - label: MLT
        quoted: {params: 20.1, miou: 77.4}
        config: fpn_mlt_4xb2-80k_cityscapes-512x1024
        weights: *mlt

  6a:
    title: SHSA and CIM, on ImageNet-1K
    dataset: imagenet
    input: [224, 224]
    scores: [top1]
    rows:
      - label: MHSA + MLP
        quoted: {params: 50.0, top1: 73.3}
        config: mlt-mhsa-mlp_8xb16-200e_in1k
      - label: SHSA + MLP
        quoted: {params: 36.1, top1: 71.2}
        config: mlt-mlp_8xb16-200e_in1k
      - label: SHSA + CIM
        quoted: {params: 14.0, top1: 79.3}
        config: *mlt

  6b:
    title: IIE, with SHSA + MLP on Cityscapes val
    dataset: cityscapes
    input: [512, 1024]
    scores: [miou]
    rows:
      - label: without IIE
        quoted: {params: 40.5, miou: 51.4}
        config: fpn_mlt-mlp-no-iie_4xb2-40k_cityscapes-512x1024
        weights: scratch
      - label: with IIE
        quoted: {params: 42.8, miou: 57.8}
        config: &study fpn_mlt-mlp_4xb2-40k_cityscapes-512x1024
        weights: scratch

  7a:
    title: Pool sizes of the first two stages, with SHSA + MLP on Cityscapes val
    dataset: cityscapes
    input: [512, 1024]
    scores: [miou]
    rows:
      - label: 1, 2, 4, 8, 16
        quoted: {params: 42.8, miou: 57.8}
        config: *study
        weights: scratch
      - label: 1, 2, 4, 8
        quoted: {params: 42.8, miou: 57.7}
        config: fpn_mlt-mlp-pool8_4xb2-40k_cityscapes-512x1024
        weights: scratch

  7b:
    title: Compression ratios, with SHSA + MLP on Cityscapes val
    dataset: cityscapes
    input: [512, 1024]
    scores: [miou]
    rows:
      - label: 1, 2, 2, 2
        quoted: {params: 47.6, miou: 50.6}
        config: fpn_mlt-mlp-s1222_4xb2-40k_cityscapes-512x1024
        weights: scratch
      - label: 1, 2, 4, 4
        quoted: {params: 43.6, miou: 52.0}
        config: fpn_mlt-mlp-s1244_4xb2-40k_cityscapes-512x1024
        weights: scratch
      - label: 1, 2, 4, 8
        quoted: {params: 42.8, miou: 57.7}
        config: *study
        weights: scratch

# Table 2: n tokens with c channels, window size M, m pooled keys, compression ratio s.
complexity:
  MHSA: 4nc² + 2n²c
  W-MHSA: 4nc² + 2M²nc
  SHSA: 2nc²/s + (n + 2m)(c/s)² + 2nmc/s

# Figure 1: the parameters of Swin-T's feed-forward networks, as stated in the introduction.
breakdown: {params: 17.28, percent: 61.1}

# `image_counts` are the exact split sizes, which the paper rounds. COCO's are after mmdet's filter.
datasets:
  imagenet:
    scope: mmpretrain
    image_counts: {train: 1281167, val: 50000}
    test_protocol: center crop
    metrics:
      top1: {label: Top-1, log_key: accuracy/top1}
      top5: {label: Top-5, log_key: accuracy/top5}
  coco:
    scope: mmdet
    image_counts: {train: 117266, val: 5000}
    test_protocol: up to 800×1333
    flops_note: with 1000 proposals and 100 masks
    metrics:
      box: {label: Box AP, log_key: coco/bbox_mAP, scale: 100}
      box50: {label: Box AP50, log_key: coco/bbox_mAP_50, scale: 100}
      box75: {label: Box AP75, log_key: coco/bbox_mAP_75, scale: 100}
      mask: {label: Mask AP, log_key: coco/segm_mAP, scale: 100}
      mask50: {label: Mask AP50, log_key: coco/segm_mAP_50, scale: 100}
      mask75: {label: Mask AP75, log_key: coco/segm_mAP_75, scale: 100}
  ade20k:
    scope: mmseg
    image_counts: {train: 20210, val: 2000}
    test_protocol: whole image
    metrics: &segmentation_metrics
      miou: {label: mIoU, log_key: mIoU}
  cityscapes:
    scope: mmseg
    image_counts: {train: 2975, val: 500}
    test_protocol: whole image
    metrics: *segmentation_metrics
