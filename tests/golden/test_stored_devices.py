"""The devices' last reports and a revoked token, as a server stored them."""

from pathlib import Path

from cloud_server.fleet import Fleet, Model


def test_stored_devices_keep_their_statuses(monkeypatch):
    monkeypatch.setattr("cloud_server.fleet.time.time", lambda: 4e9)
    fleet = Fleet(Path(__file__).with_name("fleet") / "tokens.json")
    rows = {row.name: row for row in fleet.statuses({"resnet18": Model("", ())}) if row.model}
    statuses = {name: row.status for name, row in rows.items()}
    assert statuses == {"warehouse-3": "silent", "old-van": "revoked", "gate-camera": "stopped"}
    assert rows["gate-camera"].calls > 150 and rows["gate-camera"].audited.level == 0.99
