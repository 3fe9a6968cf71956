"""Choose configs, place them on Ray and collect the results."""
