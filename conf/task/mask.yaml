_target_: orchestrator.tasks.masks.Segmentation
flips: null
ignore_class: null
