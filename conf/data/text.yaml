# Text columns. Needs data.path and data.inputs.
input_kind: text
