"""Models as C libraries: a header and a static archive, made from the same schedule as the pickle."""
