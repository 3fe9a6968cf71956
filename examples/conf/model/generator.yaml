_target_: gan.generator
units: 128
