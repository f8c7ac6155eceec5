"""Switches that disable one mechanism each, for `benchmarks.ablation`."""
