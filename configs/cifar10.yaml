# CIFAR-10 with a VAE prior, at the paper's settings (Table 3). Without data.root it is downloaded.
#   medkdu run cifar10 --out runs/cifar10
# † From the authors' code, where the paper is silent.  ‡ Chosen here, where both are.
format: 1
modality: natural
method: kdu
seed: 0

data: { root: null, table: null, layout: cifar10, download: true }
pretrain_data: { root: null, table: null }

image:
  shape: 32
  mean: [0.4914, 0.4822, 0.4465] # ‡ the data set's own
  std: [0.2023, 0.1994, 0.2010] # ‡
augment: all-strong # † the jitter's strength. Table 3 also has no-colour and no-colour-no-crop.

model:
  encoder: resnet18
  stem: small
  head_hidden: 2048 # † the width. The code has two such layers, and the paper one.
loss:
  sigma: auto # ‡ The paper picks from 0.1, 1, 10, 30, 50 and 100, and does not say which.
  ridge: null # the paper's 0.01·√batch
  temperature: 0.07 # for the baselines
prior:
  kind: vae
  network: resnet18
  dim: 256 # ‡
  epochs: null # as train.epochs
  lr: null # Adam at 1e-3. The paper has SGD at 1e-4, but not the scale of the loss that this rate belongs to.

train:
  epochs: 400
  batch_size: 256
  micro_batch: null
  optimizer: sgd
  lr: 0.3 # 0.3 · batch / 256
  momentum: 0 # †
  weight_decay: 0 # †
  schedule: cosine

eval:
  targets: [label]
