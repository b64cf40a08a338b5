from contextlib import nullcontext

from podman.errors import APIError

from torchrepro.engine import podman_store


def test_the_store_is_listed_though_other_jobs_keep_removing_images(monkeypatch):
    faults = [APIError("500 Server Error: image not known") for _ in range(10)]

    def read(_client):
        if faults:
            raise faults.pop()
        return podman_store.Store((podman_store.StoredImage("a"),))

    monkeypatch.setattr(podman_store, "connected", nullcontext)
    monkeypatch.setattr(podman_store, "_read", read)
    assert [image.id for image in podman_store.read_store().images] == ["a"]
