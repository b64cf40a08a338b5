from torchrepro.cli.main import script

script()
