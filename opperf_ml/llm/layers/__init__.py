"""The kinds of layer, one to a file. `base` says what each must provide."""
