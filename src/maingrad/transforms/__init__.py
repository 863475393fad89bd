"""Changes to a model's modules that every layout needs: fusion, precision, recomputation, compilation."""
