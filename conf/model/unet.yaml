_target_: orchestrator.models.unet.UNet
filters: [16, 32, 64]
dropout: 0.0
