from tests.runtime.fuzz import fuzz, make_seeds


def test_damaged_files_run_or_are_refused():
    tally, faults = fuzz(make_seeds(), first=0, count=1500)
    assert faults == []
    # Damage that never got past the header, or never mattered, would test nothing.
    assert min(tally["ran"], tally["refused"]) > 150
