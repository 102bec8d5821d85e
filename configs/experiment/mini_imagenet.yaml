# @package _global_
# miniImageNet's 64 training and 20 test classes, as root/train/CLASS/ and root/test/CLASS/.

root: data/mini_imagenet
method: prototypical
classify: {encoder: conv4, side: 84, ways: 20, shots: [1, 5], queries: 5, episodes: 1, steps: 40000}

trained: runs/mini_imagenet/${method}_seed${seed}.safetensors
stages:
  train_classifier: {split: train, model: null}
  eval_classifier: {split: test, model: "${trained}"}
data: ${root}
split: ${stages.${hydra:job.config_name}.split}
model: ${stages.${hydra:job.config_name}.model}
out: ${trained}
