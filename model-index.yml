Import:
  - configs/imagenet/metafile.yml
  - configs/coco/metafile.yml
  - configs/ade20k/metafile.yml
  - configs/cityscapes/metafile.yml
  - configs/more/metafile.yml
