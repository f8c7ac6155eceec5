"""Models for clustered, longitudinal and time series data."""
