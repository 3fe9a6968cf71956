"""Sizes far above real use. Beyond them a file is refused at once, before it exhausts memory."""

FIELD_BYTES = 16_000_000
COLUMNS = 20_000
IMAGE_PIXELS = 150_000_000
CLASSES = 100_000
