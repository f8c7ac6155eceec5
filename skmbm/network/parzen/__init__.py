"""Networks with Parzen nodes: family scores, stochastic EM and inference."""
