"""Files that hold the user's own captures, alone or fused with a policy and warps."""
