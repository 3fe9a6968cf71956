_target_: keras.optimizers.AdamW
learning_rate: 1.0e-3
weight_decay: 0.01
