# @package _global_
# The `paper` preset at the published size, for a GPU.

defaults:
  - override /preset: paper

size_variant: ${preset}_full_size  # names the experiment's directory in runs/

backbone:
  name: timm/resnet101.tv_in1k
  blocks: [1, 2, 3, 4]

network:
  map_channels: 256
  deformable: true
  training_proposals: 2000
  hard_examples: 512

train:
  tokens: 2450  # 798x602 pixels at 4:3
  epochs: 20
  decay_points: [0.2, 0.3]  # after epochs 4 and 6

predict:
  proposals: 2000
