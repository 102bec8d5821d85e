# @package _global_
# LaSO's protocol: 64 base and 16 novel classes of COCO. Run in this order:
#   python tools/train_laso.py +experiment=laso_coco
#   python tools/eval_laso.py +experiment=laso_coco

root: data/coco
novel: [bicycle, boat, stop sign, bird, backpack, frisbee, snowboard, surfboard, cup, fork, spoon,
  broccoli, chair, keyboard, microwave, vase]
classify: {steps: 20000, learning_rate: 0.001}

base_model: null  # a detector whose embedding has not seen the novel classes; else the shipped one
trained: runs/laso_coco/seed${seed}.safetensors
stages:
  train_laso: {model: "${base_model}"}
  eval_laso: {model: "${trained}"}
data: ${root}
model: ${stages.${hydra:job.config_name}.model}
out: ${trained}
