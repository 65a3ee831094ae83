# Age and sex on IXI, leaving out one hospital at a time, sized for two CPU cores.
#   medkdu run ixi-cpu data.root=IXI --out runs/ixi
format: 1
modality: mri
method: kdu
seed: 0

data: { root: null, table: null, sites: ixi }
pretrain_data: { root: null, table: null }

image:
  shape: [40, 48, 40]
  spacing: 4.2
augment:
  - Contrast: { log_gamma: 0.3 }
  - Cutout: { fraction: 0.25 }

model:
  encoder: convnet
loss:
  sigma: auto
  share: 0.7
prior:
  kind: vae
  dim: 96
  epochs: 25
  batch_size: 16
  lr: 2e-3

train:
  epochs: 30
  batch_size: 32
  micro_batch: null
  optimizer: adamw
  lr: 2e-3
  weight_decay: 1e-2
  schedule: cosine
  warmup_epochs: 2

eval:
  targets: [age, sex]
  folds: site
