"""Encoders, heads and the VAE."""
