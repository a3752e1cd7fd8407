"""The equations, the messages and the files, which server and site share. NumPy alone."""
