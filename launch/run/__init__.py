"""Building, resuming and running one job."""
