"""cuDNN's recurrent kernel written with ordinary operations. The stand-in GPU gives it no values."""

import tensorflow as tf


def _show_a_gpu(monkeypatch):
    """Steps are then traced as they are on a GPU."""
    listed = tf.config.list_logical_devices
    card = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(
        tf.config, "list_logical_devices", lambda kind=None: [card] if kind == "GPU" else listed(kind)
    )


def imitate_cudnn(monkeypatch):
    """Keras's own code still packs the weights and checks the mask. Returns the list of the calls' modes."""
    calls = []

    def kernel(input, input_h, input_c, params, rnn_mode, sequence_lengths, time_major, is_training):
        assert not time_major
        calls.append(rnn_mode)
        gates, width, units = 3 if rnn_mode == "gru" else 4, input.shape[-1], input_h.shape[-1]
        parts = tf.split(params, [gates * units * size for size in (width, units, 1, 1)])
        kernel, recurrent_kernel = (tf.reshape(part, [gates * units, -1]) for part in parts[:2])

        def advance(before, position):
            _, hidden, carry = before
            given = tf.split(tf.matmul(input[:, position], kernel, transpose_b=True) + parts[2], gates, 1)
            kept = tf.split(tf.matmul(hidden, recurrent_kernel, transpose_b=True) + parts[3], gates, 1)
            first, second = (tf.sigmoid(given[gate] + kept[gate]) for gate in (0, 1))
            if rnn_mode == "gru":
                new_carry = new = second * hidden + (1 - second) * tf.tanh(given[2] + first * kept[2])
            else:
                new_carry = second * carry + first * tf.tanh(given[2] + kept[2])
                new = tf.sigmoid(given[3] + kept[3]) * tf.tanh(new_carry)
            is_within = (position < sequence_lengths)[:, None]
            pairs = (new, 0.0), (new, hidden), (new_carry, carry)
            return tuple(tf.reshape(tf.where(is_within, *pair), tf.shape(hidden)) for pair in pairs)

        start = input_h[:, 0], input_h[:, 0], (input_h if rnn_mode == "gru" else input_c)[:, 0]
        outputs, hidden, carry = tf.scan(advance, tf.range(tf.shape(input)[1]), start)
        return tf.transpose(outputs, [1, 0, 2]), hidden[-1][:, None], carry[-1][:, None], None, None

    _show_a_gpu(monkeypatch)
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", kernel)
    return calls
