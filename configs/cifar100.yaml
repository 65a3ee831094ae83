# CIFAR-100 with a VAE prior, at the paper's settings (Table 3). Without data.root it is downloaded.
# ‡ Chosen here, where the paper is silent.
extends: cifar10
data: { layout: cifar100 }
image:
  mean: [0.5071, 0.4865, 0.4409] # ‡ the data set's own
  std: [0.2009, 0.1984, 0.2023] # ‡
