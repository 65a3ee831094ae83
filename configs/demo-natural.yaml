# What `medkdu demo natural` runs on the photographs of shapes that it simulates.
extends: cifar10-cpu
data: { simulated: true }
train: { epochs: 15, batch_size: 128 }
