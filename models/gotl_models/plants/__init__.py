"""Plants and their controllers: the file format, the shipped files, and one step of the dynamics."""
