"""What a traced function may use beyond NumPy: recurrence and collectives."""
