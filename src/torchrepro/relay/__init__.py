"""The results relay, an AWS Lambda. It is deployed alone, so it imports nothing else of torchrepro."""
