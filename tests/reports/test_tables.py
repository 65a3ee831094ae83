"""How a table is written for LaTeX."""

from medkdu.reports.tables import Estimate, Table, as_latex


def test_users_text_stays_text():
    latex = as_latex(Table("50% of $x", [{"site": r"\input{a}_b & c", "value": Estimate(-0.5, None, "r")}]), False)
    assert r"\caption{50\% of \$x}" in latex
    assert r"\textbackslash{}input\{a\}\_b \& c & $-$0.500 (too few to tell) \\" in latex


def test_a_table_of_many_columns_is_transposed_in_latex():
    rows = [{"site": site, **{f"finding{at}": f"{site}{at}" for at in range(14)}} for site in "ab"]
    assert "Site & a & b \\\\\n\\midrule\nFinding0 & a0 & b0 \\\\" in as_latex(Table("", rows), False)
