# CIFAR-10 with a VAE prior, at the paper's settings (Table 3). Without data.root it is downloaded.
#   medkdu run cifar10 --out runs/cifar10
# ‡ Chosen here, where the paper is silent.
format: 1
modality: natural
method: kdu
seed: 0

data: { root: null, table: null, layout: cifar10, download: true }
pretrain_data: { root: null, table: null }

image: { shape: 32 }
augment: all # or no-colour, or no-colour-no-crop

model: { encoder: resnet18, stem: small }
loss:
  sigma: auto # ‡ The paper picks from 0.1, 1, 10, 30, 50 and 100.
  temperature: 0.07 # for the baselines
prior:
  kind: vae
  network: resnet18
  dim: 256 # ‡
  epochs: null # as train.epochs
  lr: null # ‡ Adam at the prior's own rate. The paper's VAE is prior.optimizer=sgd prior.lr=1e-4.

train:
  epochs: 400
  batch_size: 256
  micro_batch: null
  optimizer: sgd
  lr: 0.3 # 0.3 · batch / 256
  weight_decay: 1e-4 # ‡
  schedule: cosine

eval:
  targets: [label]
