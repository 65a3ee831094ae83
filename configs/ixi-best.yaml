# Age and sex on IXI at an unseen hospital, with what helps against the scanner. It suits two CPU cores.
#   medkdu run ixi-best data.root=IXI sweep.seed=0,1,2 --out runs/best
# The prior is the training sites' own age and sex, so the scores are marked as pretrained with those labels.
format: 1
modality: mri
method: kdu
seed: 0

data: { root: null, table: null, sites: ixi }
pretrain_data: { root: null, table: null }

image:
  shape: [40, 48, 40]
  spacing: 4.2
  flatten_mm: 8.4
  normalise: equalise

augment:
  - Contrast: { log_gamma: 0.3 }
  - Shading: { log_gain: 0.17 }
  - Blur: { amount: 0.25 }
  - Mirror
  - Shift: { voxels: 1 }

model:
  encoder: convnet
  # A small linear head on a coarse grid. A larger one learns a few hundred scans by heart, in the encoder's place.
  head_layer: 3
  head_grid: [1, 2, 2]
  head_hidden: 0
  head_out: 32
  head_dropout: 0.2
  # The probes get the whole map of the layer below it.
  layers: [2]
  grid: [10, 12, 10]
  mirror: true

prior: { kind: columns, columns: [age, sex], supervised: true }
loss: { sigma: auto, share: 0.15 }

train:
  epochs: 30
  batch_size: 32
  micro_batch: null
  optimizer: adamw
  lr: 2e-3
  weight_decay: 1e-2
  schedule: cosine
  warmup_epochs: 3

eval:
  targets: [age, sex]
  folds: site
  standardise: false
  regions: true
