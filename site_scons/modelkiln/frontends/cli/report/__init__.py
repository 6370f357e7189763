"""The forms in which people read a diff. `content.py` chooses the words, and each of the others escapes them."""
