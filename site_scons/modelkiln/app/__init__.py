"""What the front ends share: variables, options, and the choice between compiling and importing."""
