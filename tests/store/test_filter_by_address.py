from laggard.records.cleaning import clean_tenant
from laggard.records.rows import Records, Request
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.runtime.codec import Batch
from laggard.store import read
from laggard.store.write import write_batch
from tests.support.rows import NOW

ADDRESS, URL = "ann@example.com", "https://h/m?version=2"


def test_a_filter_finds_cleaned_rows_and_those_stored_before_names_were_cleaned(database):
    names = [(ADDRESS, URL), (clean_tenant(ADDRESS), "https://h/m"), ("it's \\ bob", "other")]
    rows = [
        Request(f"r{n}", NOW, NOW + n, tenant=tenant, model=url, labels={"from": url})
        for n, (tenant, url) in enumerate(names)
    ]
    write_batch(database, Batch("older", 1, Records(rows)))
    for chosen in (Selection(tenant=ADDRESS), Selection(model=URL), Selection(labels=(("from", URL),))):
        assert read.chosen("requests", TimeRange(), chosen).count(database) == 2, chosen
    assert read.chosen("requests", TimeRange(), Selection(tenant="it's \\ bob")).count(database) == 1
