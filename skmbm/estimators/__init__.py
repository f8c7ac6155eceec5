"""Public estimators: each validates its input, delegates, and labels the results."""
