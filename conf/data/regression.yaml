# A number from the columns of a table. Needs data.path and data.target.
target_kind: number
validation_fraction: 0.2
