"""The machine and the process: devices, Ray, Slurm, placement, subprocesses and signals."""
