"""Several devices and machines: how they are connected, and messages between ranks."""
