"""One module per cloud, behind the protocol in `base`."""
