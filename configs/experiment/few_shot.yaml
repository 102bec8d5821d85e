# @package _global_
# The keys common to the base/novel experiments. docs/experiments.md says how to run them.

name: ???
variant: ${oc.select:size_variant,${preset}}
runs: runs/${name}/${variant}
base_model: ${runs}/base.safetensors
novel_model: ${runs}/${network.classifier}_${shots}shot_seed${seed}.safetensors
shots: ${oc.select:stages.${hydra:job.config_name}.shots,10}

learn:
  class_maps: false  # Of VOC's classes, only split 1's novel ones are new to their shipped heads.

# The labels of each stage. A split of null selects the job's default.
training: {data: "${root}", split: null}
supports: {data: "${training.data}", split: "${training.split}", shots: "${shots}"}
testing: {data: "${root}", split: null}

stages:
  train_net: {labels: "${training}", model: null, out: "${base_model}"}
  finetune_novel: {labels: "${supports}", model: "${base_model}", out: "${novel_model}"}
  eval_net: {labels: "${testing}", model: "${novel_model}", out: null}
  eval_episodes: {labels: "${testing}", model: "${base_model}", out: null, shots: [1, 5, 10]}
data: ${stages.${hydra:job.config_name}.labels.data}
split: ${stages.${hydra:job.config_name}.labels.split}
model: ${stages.${hydra:job.config_name}.model}
out: ${stages.${hydra:job.config_name}.out}
