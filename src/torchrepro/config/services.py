"""Read the addresses of outside services from config/services.yml."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from torchrepro.config.loader import load_layers


class GitHub(Struct, frozen=True):
    server: str
    api: str


class Crcr(Struct, frozen=True):
    callback: str


class Smtp(Struct, frozen=True):
    server: str = ""
    security: Literal["starttls", "tls", "none"] = "starttls"
    sender: str = ""
    username: str = ""


class Services(Struct, frozen=True):
    github: GitHub
    crcr: Crcr
    smtp: Smtp = Smtp()


def load_services(config_dir: Path | None) -> Services:
    return load_layers(config_dir, "services.yml", Services)
