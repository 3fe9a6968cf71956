"""How time and memory grow with the size of a job."""
