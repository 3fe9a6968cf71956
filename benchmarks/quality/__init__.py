"""How well the models and the searches learn."""
