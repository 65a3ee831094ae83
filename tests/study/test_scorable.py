"""What weakens the targets' scores is said in one line, and what the tables show in none."""

from support import build_tiny, editing, write_cohort

from medkdu.cohort.targets import check_targets


def warnings_of(root, targets):
    plan = build_tiny(root, eval__targets=targets, prior__kind="pca")
    return check_targets(plan.data.targets, plan.data.cohort, plan.data.design)


def test_tiny_sites_and_missing_labels_give_no_warning(tmp_path):
    root = write_cohort(tmp_path, {"large": (15, 15), "pair": (1, 1), "controls": (3, 0)})
    with editing(root) as table:
        table.loc[[0, 1], "age"] = "n/a"
    assert warnings_of(root, "diagnosis,age") == []


def test_rare_findings_share_one_warning(root):
    with editing(root) as table:
        table["hernia"] = table.index.isin([0, 12]).astype(int)
        table["fibrosis"] = table.index.isin([1, 24]).astype(int)
    (warning,) = warnings_of(root, "diagnosis,hernia,fibrosis")
    assert warning.startswith('For "hernia", "fibrosis", there are too few subjects of a class')
