"""What is learned: loss, metrics and prediction."""
