import doctest

import torch
from support import TINY

import medkdu


def run_example(thing):
    names = {"medkdu": medkdu}
    examples = doctest.DocTestParser().get_examples(thing.__doc__)
    for example in examples:
        exec(example.source, names)
    return names


def test_the_examples_of_the_losses_give_a_gradient():
    for loss in (medkdu.DecoupledUniformity, medkdu.KernelDecoupledUniformity):
        assert torch.count_nonzero(run_example(loss)["z"].grad)


def test_the_examples_of_methods_train(clean_root, tmp_path, monkeypatch):
    (tmp_path / "recipe.yaml").write_text(f"extends: {TINY}\ndata: {{root: {clean_root}}}\ntrain: {{epochs: 1}}")
    monkeypatch.chdir(tmp_path)
    folders = [run_example(medkdu.Method)["folder"]]
    for method in (run_example(medkdu.Objective)["BRIGHTNESS"], run_example(medkdu.Method.from_loss)["SPREAD"]):
        folders.append(medkdu.pretrain("recipe.yaml", method.name, {"method": method}, fold=0))
    assert all((folder / "fits/fold-0/encoder.safetensors").exists() for folder in folders)
