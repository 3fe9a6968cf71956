# @package _global_
defaults:
  - override /data: digits
  - override /model: generator

name: gan
task:
  _target_: gan.Gan
  noise: 16
trainer:
  epochs: 200
  batch_size: 64
  eval_every: 500
