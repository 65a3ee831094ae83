import signal

import pytest
from support import same_tensors
from tiny_training import set_up
from toy_objectives import CHECKPOINT, contrastive, settings, spoil

from medkdu import TrainingError
from medkdu.training import activations
from medkdu.training.checkpoints import read_log
from medkdu.training.hardware import choose_hardware
from medkdu.training.loop import train


@pytest.fixture(scope="module")
def batches(clean_root):
    return set_up(clean_root).batches(12)


@pytest.fixture(scope="module")
def alone(batches, tmp_path_factory):
    train(contrastive(), batches, settings(), folder := tmp_path_factory.mktemp("alone"))
    return folder


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_warning_saves_in_the_middle_of_an_epoch(batches, alone, tmp_path, number):
    with pytest.raises(TrainingError, match="saved at step 5"):
        train(spoil(contrastive(), 4, lambda loss: signal.raise_signal(number) or loss), batches, settings(), tmp_path)
    train(contrastive(), batches, settings(), tmp_path)
    assert same_tensors(tmp_path / CHECKPOINT, alone / CHECKPOINT)
    assert [row["loss"] for row in read_log(tmp_path)] == [row["loss"] for row in read_log(alone)]


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:], lambda x: b""])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(batches, alone, tmp_path, damage, capsys):
    train(contrastive(), batches, settings(save_minutes=0), tmp_path)
    (tmp_path / CHECKPOINT).write_bytes(damage((tmp_path / CHECKPOINT).read_bytes()))
    capsys.readouterr()
    train(contrastive(), batches, settings(), tmp_path)
    assert capsys.readouterr().err.count("  epoch ") == 1
    assert same_tensors(tmp_path / CHECKPOINT, alone / CHECKPOINT)


def test_the_chunk_size_follows_free_memory_and_is_kept_on_resuming(batches, tmp_path, monkeypatch):
    each = activations.bytes_per_sample(contrastive(), batches.two_samples(), choose_hardware(settings()))
    monkeypatch.setattr(activations, "activation_budget", lambda _: 4.5 * each)
    train(contrastive(), batches, settings(micro_batch="auto", epochs=1), tmp_path)
    monkeypatch.setattr(activations, "activation_budget", lambda _: 1e9)
    assert [
        row["micro_batch"] for row in train(contrastive(), batches, settings(micro_batch="auto", epochs=2), tmp_path)
    ] == [4, 4]

    monkeypatch.setattr(activations, "free_memory", lambda: 4.5 * each)
    monkeypatch.setattr(activations, "activation_budget", lambda _: 2.25 * each)
    on_a_smaller_machine = train(contrastive(), batches, settings(micro_batch="auto", epochs=3), tmp_path)
    assert [row["micro_batch"] for row in on_a_smaller_machine] == [4, 4, 2]
