"""One module of adapters for each library. The modules one folder up call them, and know no library."""
