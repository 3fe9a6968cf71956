"""What a run keeps on disk, and how the files of earlier releases are read."""
