# Five findings on 2,467 NIH chest X-rays, sized for two CPU cores. The set is too small to rank methods.
#   medkdu run nih-cpu data.root=FOLDER --out runs/nih
format: 1
modality: xray
method: kdu
seed: 0

data: { root: null, table: null }
pretrain_data: { root: null, table: null }

image: { shape: 96 }
augment:
  - RandomResizedCrop: { scale: [0.3, 1] }
  - RandomHorizontalFlip
  - RandomRotation: { degrees: 15 }

model: { encoder: resnet18 }
loss: { sigma: auto }
prior: # Weak supervision: what else is known of each image, without the five findings or "No Finding".
  kind: columns
  columns: [age, sex, view, Emphysema, Fibrosis, Hernia, Infiltration, Mass, Nodule, Pleural_Thickening, Pneumonia, Pneumothorax]

train:
  epochs: 15
  batch_size: 128
  micro_batch: null
  optimizer: adamw
  lr: 1e-3
  weight_decay: 1e-2
  schedule: cosine
  warmup_epochs: 1

eval:
  targets: [Atelectasis, Cardiomegaly, Consolidation, Edema, Effusion]
  mean: true
