# RandBits on 10,000 CIFAR-10 images, sized for two CPU cores. The prior does not see the bits.
#   medkdu run randbits-cpu data.root=FOLDER --out runs/randbits
extends: cifar10-cpu
image: { bits: 20 }
loss: { share: 0.2 }
prior: { sees_bits: false }
train: { epochs: 10 }
