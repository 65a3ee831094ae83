# RandBits-CIFAR10 with a VAE that sees the bits, at the paper's settings (Table 1).
extends: cifar10
image: { bits: 20 }
prior: { sees_bits: true, epochs: null } # The paper trains its VAE for 400 epochs: prior.epochs=400.
train: { epochs: 200 }
