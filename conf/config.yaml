# Every key and its default is in docs/config.md. An experiment file holds only what differs.
defaults:
  - orchestrator_defaults
  - _self_
  - data: digits
  - task: classification
  - model: mlp
  - optimizer: adam
  - schedule: constant
  - device: auto
  - search: grid

hydra:
  help:
    template: |
      Train, resume exactly, sweep and compare TensorFlow and Keras models.

      Choose from a group with group=option, and an experiment with +experiment=name:

      $APP_CONFIG_GROUPS
      Override any of these with key=value:

      $CONFIG
      --cfg job prints the config, -m sweeps, and --hydra-help lists Hydra's other flags.
