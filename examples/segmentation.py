"""Pretrain an encoder on heads without labels, and fine-tune it under a MONAI decoder to segment the brain.

    python examples/segmentation.py HEADS

HEADS/images holds T1-weighted heads named like IXI012_T1w.nii.gz, and HEADS/masks holds brain masks for some of them,
named like IXI012_mask.nii.gz. Four masks are trained on, and the last half are scored. The same decoder is also trained
on a random encoder, to show whether pretraining helped.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from monai.data import CacheDataset, DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks.nets.flexible_unet import UNetDecoder
from monai.transforms import Compose, LoadImage, LoadImaged
from torch import Tensor, nn

import medkdu


def pretrain(heads: dict[str, Path], side: int, epochs: int) -> Path:
    """Pretrain on scans from a MONAI Dataset, with their ids in a DataFrame. Return the model's folder."""
    recipe = {
        "modality": "mri",
        "data": {
            "scans": Dataset(list(heads.values()), LoadImage(ensure_channel_first=True)),
            "table": pd.DataFrame({"participant_id": list(heads)}),
        },
        "image": {"shape": side, "spacing": 240 / side},
        "model": {"encoder": "convnet"},
        "prior": {"kind": "pca", "dim": 16},
        "train": {"epochs": epochs, "batch_size": 16, "lr": 2e-3},
        "eval": {"targets": None},
    }
    return medkdu.pretrain(recipe, "encoders/heads")


class Segmenter(nn.Module):
    """A U-Net decoder on the encoder's feature maps."""

    def __init__(self, encoder: nn.Module, image: Tensor) -> None:
        super().__init__()
        self.encoder = encoder
        widths = [maps.shape[1] for maps in encoder.feature_maps(image[None])]
        self.decoder = UNetDecoder(
            spatial_dims=3,
            encoder_channels=[1, *widths],
            decoder_channels=[8 * 2**level for level in reversed(range(len(widths)))],
            act="relu",
            norm="batch",
            dropout=0,
            bias=False,
            upsample="deconv",
            pre_conv=None,
            interp_mode="nearest",
            align_corners=None,
            is_pad=True,
        )
        self.logits = nn.Conv3d(8, 1, 1)
        nn.init.constant_(self.logits.bias, -2)  # most voxels are no brain

    def forward(self, images: Tensor) -> Tensor:
        maps = self.encoder.feature_maps(images)
        return self.logits(self.decoder([images, *maps], skip_connect=len(maps) - 1))


def dice_after_training(encoder: nn.Module, train: Dataset, test: Dataset, steps: int) -> float:
    network = Segmenter(encoder, train[0]["image"]).train()
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    loss = DiceCELoss(sigmoid=True)
    loader = DataLoader(train, batch_size=2, sampler=torch.utils.data.RandomSampler(train, num_samples=2 * steps))
    for batch in loader:
        optimizer.zero_grad()
        loss(network(batch["image"]), batch["label"].float()).backward()
        optimizer.step()
        schedule.step()
    network.eval()
    with torch.no_grad():
        scores = [compute_dice(network(batch["image"]) > 0, batch["label"]) for batch in DataLoader(test)]
    return torch.cat(scores).mean().item()


def main(root: Path, side: int = 48, epochs: int = 30, steps: int = 150, seeds: int = 3) -> pd.DataFrame:
    """Return the mean Dice on the test heads, for each start and seed."""
    heads = {path.name.split("_")[0]: path for path in sorted(root.glob("images/*.nii.gz"))}
    masks = {path.name.split("_")[0]: path for path in sorted(root.glob("masks/*.nii.gz"))}
    labelled, tested = list(masks)[:4], list(masks)[len(masks) // 2 :]
    model = pretrain({name: path for name, path in heads.items() if name not in tested}, side, epochs)

    # `preprocess` prepares the image as pretraining did, and puts the mask on the same grid.
    load = LoadImaged(["image", "label"], ensure_channel_first=True)
    transform = Compose([load, medkdu.load_encoder(model).preprocess])
    train, test = (
        CacheDataset([{"image": heads[name], "label": masks[name]} for name in names], transform, progress=False)
        for names in (labelled, tested)
    )

    dice = {}
    for start in ("pretrained", "random"):
        for seed in range(seeds):
            torch.manual_seed(seed)
            encoder = medkdu.load_encoder(model)
            if start == "random":
                for layer in encoder.modules():
                    if hasattr(layer, "reset_parameters"):
                        layer.reset_parameters()
            torch.manual_seed(seed)  # so that both starts get the same decoder and batches
            dice[start, seed] = dice_after_training(encoder, train, test, steps)
    return pd.Series(dice).unstack()


if __name__ == "__main__":
    print(main(Path(sys.argv[1])).round(3))
