"""How a data set is laid out in files and folders. Each layout is a module that recognises itself."""
