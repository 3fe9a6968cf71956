# Needs data.path: one folder of images per class.
input_kind: image
