"""Plain Keras models that know nothing of the rest."""
