"""Find room for trials and workers on this machine or on a cluster."""
