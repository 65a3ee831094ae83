# Age and sex on IXI at an unseen hospital, from tissue maps. It suits two CPU cores.
#   medkdu run ixi-vbm data.root=IXI --out runs/vbm
# `raw` is the linear model on those maps. The encoder is pretrained with the training sites' age and sex, as in ixi-best.
extends: ixi-best

image:
  brain_mask: true # IXI Tiny's brains are masked already, and that mask is kept
  flatten_mm: 8.4
  registration: deformable
  tissues: [gm, wm, csf]
  modulate: false # The local volume change differs between scanners, and shifts a new site's ages.
  normalise: none
  shape: [40, 48, 40]
  spacing: 4

augment:
  - Blur: { amount: 0.25 }
  - Mirror
  - Shift: { voxels: 1 }

train: { epochs: 12, warmup_epochs: 1 }

eval:
  mirror_raw: true
  standardise_raw: true
  regions: false # without modulation they are no volumes
  save: stack
