"""The numpy device: the reference, and the host for whatever another device lacks."""
