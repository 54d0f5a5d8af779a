"""`profile` and signposts."""
