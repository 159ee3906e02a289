"""What the clauses measure with: the right results and their budgets, comparisons, and diagnoses."""
