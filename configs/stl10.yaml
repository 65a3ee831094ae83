# STL-10 with a VAE prior, at the paper's settings (Table 3). Without data.root it is downloaded.
# The unlabelled images are pretrained on, and the probe is fitted on the 5,000 labelled ones.
extends: cifar10
data: { layout: stl10 }
image: { shape: 96 }
model: { stem: large }
