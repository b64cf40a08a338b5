from records import write_run
from torchrepro.model.run import Run


def test_a_record_is_saved_though_a_path_in_it_was_not_decoded(tmp_path):
    undecoded = "/home/zoë/".encode().decode("ascii", "surrogateescape") + "\udcff"
    assert Run.open(write_run(tmp_path, {}, upstream=undecoded).path).record.upstream == "/home/zoë/\ufffd"
