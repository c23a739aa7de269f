def test_quick_study_sweeps_both_methods_and_draws_its_charts(quick_study, tmp_path):
    [(untouched, coarse, *_, product)] = quick_study("attribution.py")
    assert "no guarantee" in untouched["method"]
    assert float(untouched["distance"]) == 0 < float(coarse["distance"])
    assert float(untouched["mean error %"]) < 0.01 < float(coarse["mean error %"])
    assert product["method"] == "incrowd attribute"
    assert float(product["mean error %"]) < 20
    assert len([*tmp_path.glob("attribution-*.svg")]) == 3
