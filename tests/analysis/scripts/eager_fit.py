import tensorflow as tf
from common import MENDED, features, fit, labels

fit(tf.data.Dataset.from_tensors((features, labels)).repeat(), run_eagerly=not MENDED)
