"""Latent class models on NumPy arrays.

Labels are concatenated into *slots*, as in `skmbm.models.categorical`. Column 0 is a
constant with the single slot 0, so the parameters form one *parameter table* with a column
for each class. Row 0 holds the class weights, and the row of every other slot the
probability of that label. The slots are followed by the means of the standardised
measurements, and then their standard deviations.
"""
