"""Measures drafters against plain decoding. Not a public interface: use `forerun bench --json`."""
