"""One guard to a file. Every subclass of `base.Guard` in this package is found by itself."""
