"""Models of standardised rows, independent of the user's table format."""
