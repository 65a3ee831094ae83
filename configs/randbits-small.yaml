# RandBits on the whole of CIFAR-10 with a VAE that sees the bits, sized for two CPU cores.
#   medkdu run randbits-small data.root=FOLDER --out runs/randbits
extends: cifar10-cpu

image: { bits: 20 }
augment:
  - RandomResizedCrop: { scale: [0.4, 1] }
  - RandomHorizontalFlip
  - ColorJitter
  - RandomGrayscale

model: # Its pooling and its wide last layer gain more than any setting of the loss.
  encoder: sfcn
  options: { channels: [24, 48, 96, 192, 1024] }
loss: { share: 0.25, t: 4 }
prior: { kind: vae, sees_bits: true, dim: 64, whiten: true, epochs: 3, batch_size: 128, lr: 2e-3 }
train: { epochs: 12 }
