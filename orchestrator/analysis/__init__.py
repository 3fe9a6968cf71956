"""Where the time went, and the doctor."""
