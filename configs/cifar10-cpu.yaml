# 10,000 CIFAR-10 images, sized for two CPU cores.
#   medkdu run cifar10-cpu data.root=FOLDER --out runs/cifar10
format: 1
modality: natural
method: kdu
seed: 0

data: { root: null, table: null }
pretrain_data: { root: null, table: null }

image: { shape: 32 }
augment:
  - RandomResizedCrop: { scale: [0.3, 1] }
  - RandomHorizontalFlip
  - ColorJitter
  - RandomGrayscale

model: { encoder: convnet }
loss:
  sigma: auto
  share: 0.9 # Augmentation suffices here, and a weak prior that keeps less costs accuracy.
  temperature: 0.2 # for the baselines
prior: { kind: pca, dim: 64, whiten: true }

train:
  epochs: 30
  batch_size: 256
  micro_batch: null
  optimizer: adamw
  lr: 3e-3
  weight_decay: 1e-2
  schedule: cosine
  warmup_epochs: 1

eval:
  targets: [label]
