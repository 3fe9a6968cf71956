"""Every private name of another library that we depend on, and every patch of one."""
