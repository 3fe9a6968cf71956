# Classes from the columns of a table. Needs data.path and data.target.
validation_fraction: 0.2
