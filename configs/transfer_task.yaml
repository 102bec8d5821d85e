# python tools/transfer_task.py data=VOC2007 'novel=[cow,bus]' out=model.safetensors
defaults: [common, _self_]

novel: ???  # the classes to add; any boxes of theirs are ignored
out: ???
model: null  # to add the classes to; by default, one that is learned from data
shots: null  # of each known class
correlations: null  # a CSV file; by default, from the embeddings of the names
method: ttnet  # or a baseline: nearest, mean
ttnet:
  steps: 100
  learning_rate: 0.05
  consistency_weight: 10
  self_mode_period: 4
