# ImageNet100 with BigBiGAN's features as the prior, at the paper's settings (Table 2).
#   medkdu run imagenet100 data.root=ILSVRC2012 prior.path=bigbigan.npz --out runs/imagenet100
# † From the authors' code, where the paper is silent.
format: 1
modality: natural
method: kdu
seed: 0

data: { root: null, table: null, layout: folders, classes: imagenet100 } # classes: null takes every folder
pretrain_data: { root: null, table: null }

image: { shape: 224, resize: 256 } # † the resize, and ImageNet's mean and std, which are the default
augment:
  - RandomResizedCrop
  - RandomHorizontalFlip
  - ColorJitter: { brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2 } # †
  - RandomGrayscale

model: { encoder: resnet50, head_hidden: 2048 } # † the head's width
loss:
  sigma: 100 # †
  ridge: 0.01 # The code's, since σ is. The paper's 0.01·√batch is 16 times as large.
  temperature: 0.07 # for the baselines
prior: { kind: file, path: null }

train:
  epochs: 400
  batch_size: 256
  micro_batch: auto # the whole batch at once needs over 20 GiB
  optimizer: lars
  lr: 0.32 # The paper's 0.02 · √batch. The code has 0.36.
  momentum: 0.9 # †
  weight_decay: 1e-6 # †
  schedule: cosine

eval:
  targets: [label]
