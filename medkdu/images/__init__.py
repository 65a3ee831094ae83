"""Finds, reads, preprocesses and augments images.

Each modality is a package that starts at its `modality.py`. The modules beside them hold what they share.
"""
