"""Compilation, SIMD vectors, random streams, parallel execution, validation and warnings."""
