"""Where along an axis does something change? Pure: whoever asks brings an oracle that runs the probes."""
