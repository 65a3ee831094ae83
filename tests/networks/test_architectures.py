"""medkdu's own networks against those of torchvision and MONAI."""

import pytest
import torch
import torchvision

from medkdu.networks.encoders import ENCODERS, build_encoder, feature_maps
from medkdu.recipe.training_keys import Model


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_the_resnets_are_torchvisions(name):
    theirs, images = getattr(torchvision.models, name)().eval(), torch.rand(2, 3, 64, 64)
    theirs.fc = torch.nn.Identity()
    ours = build_encoder(Model(encoder=name), (3, 64, 64)).eval()
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(images), theirs(images))
    assert (
        feature_maps(build_encoder(Model(encoder=name, stem="small"), (3, 32, 32)), images[..., :32, :32])[0].shape[2]
        == 32
    )


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("axes", [2, 3])
def test_the_last_feature_map_pools_to_the_encoders_output(name, axes):
    images = torch.rand(1, 1, *[32] * axes)
    encoder = build_encoder(Model(encoder=name), images.shape[1:]).eval()
    torch.testing.assert_close(feature_maps(encoder, images)[-1].flatten(2).mean(2), encoder(images))


def test_densenet_weights_load_into_plain_monai():
    from monai.networks.nets import DenseNet121

    encoder, plain = build_encoder(Model(), (1, 32, 32, 32)).eval(), DenseNet121(3, 1, 1024).eval()
    missing, unexpected = plain.load_state_dict(encoder.state_dict(), strict=False)
    assert (missing, unexpected) == (["class_layers.out.weight", "class_layers.out.bias"], [])
    images = torch.rand(2, 1, 32, 32, 32)
    torch.testing.assert_close(plain.class_layers.out(encoder(images)), plain(images))
