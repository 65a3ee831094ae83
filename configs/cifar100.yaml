# CIFAR-100 with a VAE prior, at the paper's settings (Table 3). Without data.root it is downloaded.
extends: cifar10
data: { layout: cifar100 }
