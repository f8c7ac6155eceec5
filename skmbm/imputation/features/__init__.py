"""The inputs of the conditionals: expansions of columns, and features from other rows."""
