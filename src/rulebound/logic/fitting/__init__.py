"""`fit`: a search for the thresholds, wiring and tables of the best circuit within a budget of LUTs."""
