"""`--on HOST`: run torchrepro itself on another host, through ssh."""
