"""Whether runs end with the same bits after kills."""
