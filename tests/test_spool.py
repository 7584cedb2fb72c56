from laggard.spool import Spool


def test_batches_survive_a_restart_in_order(tmp_path):
    spool = Spool(tmp_path, 10**6)
    for data in (b"one", b"two"):
        spool.add(data, 1)
    (tmp_path / "draft").write_bytes(b"half a bat")
    spool = Spool(tmp_path, 10**6)
    spool.add(b"three", 1)
    taken = []
    while entry := spool.oldest():
        taken.append((entry.number, entry.path.read_bytes()))
        spool.remove(entry)
    assert (taken, spool.bytes) == ([(1, b"one"), (2, b"two"), (3, b"three")], 0)


def test_past_its_size_the_oldest_rows_are_given_up_and_counted(tmp_path):
    spool = Spool(tmp_path, 3 * 4096)
    assert [spool.add(b"x" * 4000, rows) for rows in (10, 20, 30, 40, 50)] == [0, 0, 0, 10, 20]
    assert len(list(tmp_path.iterdir())) == 3


def test_a_disk_that_refuses_costs_only_that_batch(tmp_path):
    spool = Spool(tmp_path, 10**6)
    (tmp_path / "draft").mkdir()
    assert (spool.add(b"x", 7), spool.oldest()) == (7, None)
