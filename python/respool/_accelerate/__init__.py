"""`accelerate`, `explain`, `restore` and budgets."""
