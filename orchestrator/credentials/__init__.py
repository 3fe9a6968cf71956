"""Tell secrets from other text, and keep them out of stored code and config files."""
