def test_quick_study_undoes_printed_noise_and_not_release(shared, quick_study, tmp_path):
    (guess,), (forest, blind), (noise,), (release,) = quick_study("bank.py")

    assert 85 < float(guess["accuracy %"]) < 92
    assert min(float(forest["AUC"]), float(blind["AUC"])) > 0.6
    assert float(noise["all five recovered %"]) == 100
    assert float(release["Singling out %"]) < 10 < 90 < float(noise["Singling out %"])
    assert len([*tmp_path.glob("bank-*.svg")]) == 2
