"""`Report`, and the folders that respool writes."""
