"""What a job does while its run is open."""
