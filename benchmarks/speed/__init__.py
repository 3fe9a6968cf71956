"""How quick training, scripts, sweeps and commands are, against what users would run otherwise."""
