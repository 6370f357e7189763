"""Write a library, and check it in a program that links it."""
