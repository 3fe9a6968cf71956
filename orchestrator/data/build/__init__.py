"""The passes that turn a source into a store: read, plan, split, fit and write."""
