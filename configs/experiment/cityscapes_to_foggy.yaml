# @package _global_
# FAFRCNN from Cityscapes to Foggy Cityscapes, with one foggy box of each class. Run in this order:
#   python tools/train_net.py +experiment=cityscapes_to_foggy
#   python tools/adapt_domain.py +experiment=cityscapes_to_foggy --multirun seed=0,1,2
#   python tools/eval_net.py +experiment=cityscapes_to_foggy --multirun seed=0,1,2
# To score the unadapted model, run eval_net.py with 'model=${clear}' and no sweep.

defaults: [full_size, fafrcnn, _self_]

backbone:
  name: timm/resnet50.tv_in1k
network:
  deformable: false
train:
  tokens: 3700  # 1204x602 pixels

data: data/cityscapes
beta: 0.02
clear: runs/cityscapes/clear.safetensors
adapted: runs/cityscapes/foggy_${beta}_seed${seed}.safetensors

source: ${data}
source_split: train
shots: 1
rule: coco

stages:
  train_net: {split: train, model: null, out: "${clear}"}
  adapt_domain: {split: "train_foggy_${beta}", model: "${clear}", out: "${adapted}"}
  eval_net: {split: "val_foggy_${beta}", model: "${adapted}", out: null}
split: ${stages.${hydra:job.config_name}.split}
model: ${stages.${hydra:job.config_name}.model}
out: ${stages.${hydra:job.config_name}.out}
