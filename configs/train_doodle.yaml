# python tools/train_doodle.py data=coco/ sketches=quickdraw/ out=doodle.safetensors
defaults: [common, _self_]

sketches: ???  # a directory of CLASS.ndjson files
out: ???
shots: 30  # sketches of each file
doodle:
  losses: [triplet, domain, semantic]
  epochs: 30
  steps_per_epoch: 1
  batch_size: 32
  learning_rate: 0.02
  seed: ${seed}
