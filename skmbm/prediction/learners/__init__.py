"""Base learners of the stacked ensemble, which predict a target from complete rows."""
