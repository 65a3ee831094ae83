# CUB-200-2011 with each image's 312 attributes as the prior, at the paper's settings (Table 4).
#   medkdu run cub200 data.root=CUB_200_2011 --out runs/cub200
extends: cifar10
data: { layout: cub200, download: false }
image: { shape: 224, resize: 256 }
model: { stem: large }
loss: { sigma: 20 } # from the authors' code
prior: { kind: attributes }
train: { epochs: 1000 }
