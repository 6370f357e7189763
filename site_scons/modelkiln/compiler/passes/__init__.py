"""The passes, one in each file. A pass is a function from a graph and a machine to a graph. `order.py` lists them."""
