"""Utilities that know nothing of builds: errors, files, chunks, JSON documents, protobuf and signatures."""
