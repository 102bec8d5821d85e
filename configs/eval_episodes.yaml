# python tools/eval_episodes.py data=VOC2007 split=test model=base.safetensors
defaults: [common, _self_]

model: ???
support_split: null
episodes: 500
ways: 5
shots: [1, 5, 10]
queries: 10
