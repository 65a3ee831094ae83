# Weakly supervised pretraining on CheXpert, at the paper's settings (Table 5).
#   medkdu run chexpert data.root=CheXpert-v1.0-small prior.path=chexpert_resnet18.ckpt --out runs/chexpert
# † From the authors' code, where the paper is silent.
format: 1
modality: xray
method: kdu
seed: 0

data: { root: null, table: null, views: [all] } # † Lateral images are trained on and scored too.
pretrain_data: { root: null, table: null }

image: { shape: 224, mean: 0.5024, std: 0.2898 } # † the mean and std
augment:
  - RandomResizedCrop: { scale: [0.08, 1] }
  - RandomHorizontalFlip
  - RandomRotation: { degrees: 45 }

model: { encoder: resnet18, head_hidden: 2048 } # † the head's width
loss:
  sigma: 10 # †
  ridge: 0.01 # The code's, since σ is. The paper's 0.01·√batch is 32 times as large.
  temperature: 0.07 # for the baselines
prior:
  kind: gloria
  path: null
  paper_input: true # † σ belongs to the features of this input.

train:
  epochs: 400
  batch_size: 1024
  micro_batch: auto # the whole batch at once needs over 20 GiB
  optimizer: lars # †
  lr: 2 # † 0.5 · batch / 256
  momentum: 0.9 # †
  weight_decay: 1e-6 # †
  schedule: cosine # †
  warmup_epochs: 0 # †

eval:
  targets: [Atelectasis, Cardiomegaly, Consolidation, Edema, Pleural Effusion]
  mean: true
  uncertain: ignore # the paper fits its probes on certain labels
  # The code counts an empty finding as negative only beside "No Finding", which neither policy here does.
  # With `ignore`, Atelectasis would have 1,328 negatives in 223,414 rows.
  unmentioned: negative
