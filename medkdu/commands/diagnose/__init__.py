"""`medkdu diagnose`: what the theory says of a kernel, an encoder and an augmentation."""
