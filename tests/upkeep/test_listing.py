from contextlib import nullcontext

from podman.errors import APIError

from torchrepro.engine import inventory


def test_the_store_is_listed_though_other_jobs_keep_removing_images(monkeypatch):
    faults = [APIError("500 Server Error: image not known") for _ in range(10)]

    def read(_client):
        if faults:
            raise faults.pop()
        return inventory.Store((inventory.StoredImage("a"),))

    monkeypatch.setattr(inventory, "connected", nullcontext)
    monkeypatch.setattr(inventory, "_read", read)
    assert [image.id for image in inventory.read_store().images] == ["a"]
