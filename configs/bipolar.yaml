# Bipolar disorder against controls on unseen sites, at the paper's settings.
#   medkdu run bipolar data.root=BIOBD pretrain_data.root=BHB --out runs/a
# † From the authors' code for their other brain studies, where the paper is silent.  ‡ Chosen here, where both are.
format: 1
modality: mri
method: kdu
seed: 0

data:
  root: null
  table: null
  sites: auto # sites/biobd.yaml if the table has BIOBD's sites
pretrain_data:
  root: null # without it, pretraining is repeated for each fold on its training sites
  table: null

image: # CAT12's 121×145×121 grid, cropped and padded to 128³, z-scored over all voxels †
  shape: [128, 128, 128]
  spacing: 1.5
  centre: [0, -18, 18] # the middle of that grid, in MNI space
  normalise: zscore
augment:
  - Cutout: { fraction: 0.25 }

model:
  encoder: densenet121
  head_hidden: 512 # †
  head_out: 128
loss:
  kernel: rbf
  sigma: auto # ‡ The paper picks from 0.1, 1, 10, 30, 50 and 100, and does not say which.
  t: 2
  ridge: null # 0.01·√batch
prior: # ‡ The paper uses a VAE's mean, and gives no recipe for it.
  kind: vae
  dim: 128
  beta: 1
  lr: 3e-4

train:
  epochs: 50
  batch_size: 64
  micro_batch: auto # the whole batch at once needs about 120 GiB in fp32; see docs/hardware.md
  views: 2
  optimizer: adam # †
  lr: 1e-4 # †
  weight_decay: 5e-5 # †
  schedule: step # †
  step_epochs: 10
  step_factor: 0.9

eval:
  targets:
    - { column: diagnosis, kind: binary }
  folds: 5
