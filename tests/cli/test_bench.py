import torch


def test_times_all_three_and_restores_torchs_threads(xnnlower, files):
    threads = torch.get_num_threads()
    outcome = xnnlower("bench", files / "cnn.pt2", "--runs", 2, "--threads", threads + 1, "--json")
    ours, stock, eager = outcome.json["contestants"]
    assert [entry["name"] for entry in (ours, stock, eager)] == ["xnnlower", "stock", "eager"]
    assert all(entry["milliseconds"] > 0 for entry in (ours, stock, eager))
    assert (ours["delegates"], ours["operators_outside"]) == (1, 0)
    assert max(ours["error"], stock["error"]) < 1e-4
    assert all(entry["load_peaks"].keys() == {"heap", "mmap"} for entry in (ours, stock))
    assert torch.get_num_threads() == threads
