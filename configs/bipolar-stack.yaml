# Bipolar disorder against controls, by a stack of the encoder, regional volumes, and voxels as ixi-vbm treats them.
# It has not been run on real BHB or BIOBD.
#   medkdu run bipolar-stack data.root=BIOBD pretrain_data.root=BHB --out runs/stack
# With FreeSurfer's measures, add eval.features_table=FILE, and they join the stack.
extends: bipolar-robust

image: { normalise: none } # modulated maps' values are volumes

augment:
  - Blur: { amount: 0.25 }
  - Mirror
  - Shift: { voxels: 1 }

eval:
  mirror_raw: true
  standardise_raw: true
  save: stack
  with_covariates: true
