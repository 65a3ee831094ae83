image: { shape: 8, spacing: 2 }
model: { encoder: convnet, options: { width: 4 }, head_hidden: 16, head_out: 8 }
prior: { kind: vae, dim: 4 }
train: { epochs: 2, batch_size: 12, lr: 1e-3, device: cpu, precision: fp32 }
eval: { targets: [diagnosis, age], maps: 0, save: encoder }
