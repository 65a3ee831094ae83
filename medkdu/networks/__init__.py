"""Networks: medkdu's own encoders and other people's, their heads, their weights, and ways to run them faster."""
