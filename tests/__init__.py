"""A regular package, or one of the same name that tf2onnx installs would hide it."""
