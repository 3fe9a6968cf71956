"""Where rows come from: paths and their layouts, downloads, built-in sets and users' functions."""
