# UT-Zappos50K with its 126 attributes as the prior, at the paper's settings (Table 4).
#   medkdu run utzappos data.root=ut-zap50k --out runs/utzappos
extends: cifar10
data: { layout: utzappos, download: false }
loss: { sigma: 100 } # from the authors' code
prior: { kind: attributes }
train: { epochs: 1000 }
