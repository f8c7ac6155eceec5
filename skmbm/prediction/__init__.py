"""The conditional of a regressor's or classifier's target."""
