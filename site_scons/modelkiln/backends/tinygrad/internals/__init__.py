"""The only code that uses or patches tinygrad's internals."""
