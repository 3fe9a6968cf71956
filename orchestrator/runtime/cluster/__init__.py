"""The one place that starts or joins Ray."""
