"""One module for each tab. A page is a plain function, run in a thread with its visitor's login."""
