"""Find a source's files, and read them into tables."""
