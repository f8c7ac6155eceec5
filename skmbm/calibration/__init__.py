"""The stage that is fitted to out-of-fold predictions: stack, calibrate, extrapolate."""
