"""`status` reads the logs of public verl runs."""

import json


def test_public_logs_read_as_their_index_says(shared, cli):
    index = json.loads((shared / "logs/index.json").read_text())
    assert index
    for entry in index:
        found = cli("status", shared / "logs" / entry["file"], "--json").json
        found["cause"] = found["cause"] and found["cause"]["kind"]
        assert {key: found[key] for key in entry["expected"]} == entry["expected"], entry["file"]
