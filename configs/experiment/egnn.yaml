# @package _global_
# EGNN's published recipe on miniImageNet, 5-way 5-shot. method=egnn-joint is the transductive form,
# and classify.labeled_fraction=0.2 the semi-supervised one.

defaults: [mini_imagenet, _self_]

method: egnn
classify:
  encoder: conv4-wide
  ways: 5
  shots: [5]
  queries: 1
  episodes: 40
  steps: 100000
  learning_rate: 0.001
  method_rate: 0.001
  halving_steps: 15000
