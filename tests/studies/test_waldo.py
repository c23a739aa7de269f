def test_quick_study_covers_population_size_churn_panel_and_attack(shared, quick_study, tmp_path):
    population, churn, (panel,), (swap,) = quick_study("waldo.py")

    rule = {row["people"]: float(row["the paper's rule"]) for row in population}
    assert (rule["336"], round(rule["3,333"], 2)) == (23.53, 2.37)  # as printed beside figure 2
    needed = [float(row["regress"]) for row in population]
    assert needed == sorted(set(needed), reverse=True)

    cells = {(row["method"], row["people"], float(row["ε"])): row for row in churn}
    assert cells["share", "1,111", 0.01]["refused"] == "1"
    assert float(cells["regress", "3,333", 3]["MAPD"]) < 1.6

    assert all(0 < float(panel[name]) < 3 for name in ("pooled", "negbin", "random", "fixed"))
    assert float(panel["error of totals"]) < 0.3
    assert float(swap["empirical ε"]) > 1
    assert len([*tmp_path.glob("waldo-*.svg")]) == 6
