"""The private names of other libraries that we depend on, in one file for each library."""
