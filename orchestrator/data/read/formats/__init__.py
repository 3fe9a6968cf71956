"""One module for each kind of file. Each cuts a file into pieces that can be read apart."""
